"""The mlx-lm classes for a checkpoint, and the config that they need.

Version 0.32.2 lacks SmolVLM, whose language model is a Llama. And its wrappers for multimodal checkpoints
each expect one layout of the config and the tensors, where publishers use several.
"""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from mlx_lm.models import llama
from mlx_lm.utils import _get_classes
from transformers import AutoConfig

from mlxserve.cache.adapters import Arrays
from mlxserve.core.request import Json
from mlxserve.models.checkpoint import Checkpoint, tensors_in

# The names of the language model's tensors, both as published and as mlx-vlm converts them.
_TEXT_TENSOR = re.compile(r"(?:model\.text_model\.|language_model\.|(?=lm_head\.))(.+)")
# These wrappers know only the names from before transformers 4.52.
_WITH_OLD_NAMES = ("gemma3", "pixtral", "lfm2-vl")
# transformers leaves these out of a text config if they have their usual values.
_OFTEN_OMITTED = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "rms_norm_eps", "vocab_size",
)  # fmt: skip


@dataclass
class _SmolVlmArgs(llama.ModelArgs):  # type: ignore[misc]
    @classmethod
    def from_dict(cls, params: Json) -> Any:
        return llama.ModelArgs.from_dict({"tie_word_embeddings": False} | params["text_config"])


class _SmolVlmText(llama.Model):  # type: ignore[misc]
    def sanitize(self, weights: Arrays) -> Any:
        renamed = {}
        for name, weight in weights.items():
            if found := _TEXT_TENSOR.fullmatch(name):
                renamed[found[1] if found[1].startswith("lm_head.") else f"model.{found[1]}"] = weight
        return super().sanitize(renamed)


def model_classes(config: Json) -> Any:
    """The model's class and that of its arguments. Raises for an architecture that cannot run."""
    text_type = (config.get("text_config") or {}).get("model_type")
    if (config.get("model_type"), text_type) == ("idefics3", "llama"):
        return _SmolVlmText, _SmolVlmArgs
    model, arguments = _get_classes(config)
    return _taking_new_names(model) if config["model_type"] in _WITH_OLD_NAMES else model, arguments


@cache
def _taking_new_names(base: Any) -> type:
    def sanitize(model: Any, weights: Arrays) -> Any:
        def old(name: str) -> str:
            name = name.replace("model.language_model.", "language_model.model.").removeprefix("model.")
            return f"language_model.{name}" if name.startswith("lm_head.") else name

        return base.sanitize(model, {old(name): weight for name, weight in weights.items()})

    return type(base.__name__, (base,), {"sanitize": sanitize, "__module__": base.__module__})


def completed_config(checkpoint: Checkpoint) -> Json:
    """The keys to replace in a multimodal config, so that its text config says all that mlx-lm asks."""
    top = checkpoint.config
    if not (text := top.get("text_config")) or top.get("model_file"):
        return {}
    implied = _rope_keys(text.get("rope_parameters") or {}) | {"num_experts": text.get("num_local_experts")}
    if (text_type := text.get("model_type")) in ("llama", "mistral"):
        usual = AutoConfig.for_model(text_type, **{key: text[key] for key in _OFTEN_OMITTED if key in text})
        implied |= {key: getattr(usual, key) for key in _OFTEN_OMITTED}
    text = {key: value for key, value in implied.items() if value} | text
    # Gemma's wrappers overwrite the text's vocabulary size with the one at the top.
    vocabulary = {"vocab_size": text["vocab_size"]} if "vocab_size" in text else {}
    return {"text_config": text | {"tie_word_embeddings": _is_tied(checkpoint)}, **vocabulary}


def _rope_keys(parameters: Json) -> Json:
    """The older keys for what transformers 5 saves as `rope_parameters`. Gemma's are by the kind of layer."""
    full = parameters.get("full_attention") or parameters
    return {
        "rope_theta": full.get("rope_theta"),
        "rope_scaling": full if full.get("rope_type") in ("linear", "yarn", "llama3") else None,
        "rope_local_base_freq": (parameters.get("sliding_attention") or {}).get("rope_theta"),
    }


def _is_tied(checkpoint: Checkpoint) -> bool:
    """Either level of the config may say so, and the two can disagree. Then the tensors settle it."""
    levels = checkpoint.config, checkpoint.config["text_config"]
    top, text = (level.get("tie_word_embeddings") for level in levels)
    if any("lm_head." in name for file in checkpoint.weight_files for name in tensors_in(file)):
        return bool(text) and top is not False  # to use a stored output layer is never wrong
    return bool(top or text) or (top is None and text is None)
