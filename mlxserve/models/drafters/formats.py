"""Telling a drafter from a chat model, and one format from another, by the config."""

from dataclasses import dataclass

from mlxserve.core.request import Json
from mlxserve.models.drafters.spec import Kind

_DFLASH = {"DFlashDraftModel", "DFlash2DraftModel"}
_DFLASH_DEFAULTS = {"block_size": 16, "input_embedding_scale": 1.0, "output_multiplier": 1.0}
_ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant")


@dataclass(frozen=True)
class DrafterFormat:
    name: str
    kind: Kind | None = None
    """None for a format that we know and cannot draft with."""

    @property
    def purpose(self) -> str:
        if self.kind:
            return f"{self.name}, which drafts for another model when given as --draft-model"
        return f"{self.name}, which mlxserve cannot use"


def drafter_format(config: Json) -> DrafterFormat | None:
    """Returns None for a model that is not a drafter."""
    model_type, classes = str(config.get("model_type")), _architectures(config)
    if relative := _unsupported(config):  # checked first, since several also have DFlash's keys
        return DrafterFormat(relative)
    if model_type == "qwen3_5_mtp":
        return DrafterFormat("an MTP head of the Qwen3.5 family", "mtp")
    if model_type in _ASSISTANTS:
        return DrafterFormat("a Gemma 4 assistant", "assistant")
    if _DFLASH.intersection(classes) or ("dflash_config" in config and not classes):
        version = " 2" if "DFlash2DraftModel" in classes else ""
        return DrafterFormat(f"a DFlash{version} drafter", "dflash")
    if model_type.endswith("_mtp"):
        return DrafterFormat(f"an MTP head of another family ({model_type})")
    if "draft_vocab_size" in config:  # the first EAGLE-3 drafters call themselves plain Llamas
        return DrafterFormat("an EAGLE-3 drafter")
    is_named_so = model_type.endswith(("_assistant", "_speculator")) or "DraftModel" in " ".join(classes)
    if is_named_so or "dflash_config" in config:
        return DrafterFormat(f"a drafter of another kind ({', '.join(classes) or model_type})")
    return None


def dflash_options(config: Json) -> Json:
    """A DFlash drafter's options, with defaults. Older configs have some of them at the top level."""
    options: Json = _DFLASH_DEFAULTS | config | config["dflash_config"]
    stated = (options.get(key) for key in ("is_causal", "causal", "dflash_query_causal"))
    return options | {"is_causal": next((value for value in stated if value is not None), None)}


def _unsupported(config: Json) -> str | None:
    options = config.get("dflash_config")
    keys = config | (options if isinstance(options, dict) else {})
    labels = [keys.get(key) for key in ("model_type", "speculators_model_type", "projector_type")]
    words = " ".join(map(str, [*labels, *_architectures(config)])).lower()
    if "dspark" in words or keys.get("markov_rank"):
        return "a DSpark drafter"
    if "eagle" in words and "vision_config" not in config:  # a family of vision models shares the name
        return "an EAGLE drafter"
    if "speculators_model_type" in config or "aux_hidden_state_layer_ids" in config:
        return 'a drafter in the "speculators" packaging'
    if "medusa_num_heads" in config:
        return "a Medusa drafter"
    if isinstance(options, dict) and (projector := options.get("projector_type")):
        return f"a relative of DFlash ({projector})"
    return None


def _architectures(config: Json) -> list[str]:
    stated = config.get("architectures") or []
    return list(map(str, stated if isinstance(stated, list) else [stated]))
