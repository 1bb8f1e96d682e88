"""What an encoder's makers chose: its pooling, its dense layers and its length."""

import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeGuard

from pydantic import BaseModel, PositiveInt, TypeAdapter, ValidationError

from mlxserve.config.settings import Settings
from mlxserve.core.encoders import SUGGESTED_MODELS, TASK_NAMES, EncoderTask, Pooling
from mlxserve.core.request import Json
from mlxserve.errors import UnsupportedModel
from mlxserve.models.checkpoint import Checkpoint, read_any_json, read_json, tensors_in
from mlxserve.models.config_check import check_config
from mlxserve.models.encoders.nomic import nomic_config
from mlxserve.models.encoders.task import is_classifier, num_labels

_FAMILIES: dict[EncoderTask, dict[str, str]] = {
    "embedding": {
        "bert": "BERT",
        "xlm-roberta": "XLM-RoBERTa",
        "modernbert": "ModernBERT",
        "mpnet": "MPNet",
        "nomic_bert": "nomic-embed-text",
        "qwen3": "Qwen3-Embedding",
        "gemma3_text": "EmbeddingGemma",
    },
    "rerank": {
        "bert": "BERT",
        "xlm-roberta": "XLM-RoBERTa",
        "modernbert": "ModernBERT",
        "qwen3": "Qwen3-Reranker",
    },
}
_POOLING_OF_FAMILY: dict[str, Pooling] = {"qwen3": "lasttoken", "gemma3_text": "mean"}
_POOLINGS: dict[str, Pooling] = {
    "cls": "cls",
    "cls_token": "cls",
    "mean": "mean",
    "mean_tokens": "mean",
    "max": "max",
    "max_tokens": "max",
    "lasttoken": "lasttoken",
}
_KNOWN_MODULES = ("Transformer", "Pooling", "Dense", "Normalize")
_UNSTATED_LENGTH = 512


@dataclass(frozen=True)
class DenseLayer:
    """A dense layer that follows the pooling."""

    file: Path
    has_tanh: bool


@dataclass(frozen=True)
class EncoderSpec:
    checkpoint: Checkpoint = field(compare=False)
    config: Json = field(compare=False)
    """The checkpoint's config, with its sizes under BERT's keys."""
    task: EncoderTask
    max_tokens: int
    """The longest text, or query and document together, with the special tokens counted."""
    dtype: str
    """The value of --dtype."""
    lowercases: bool
    pooling: Pooling | None = None
    """This field and those below apply only to embedding models."""
    dense_layers: tuple[DenseLayer, ...] = ()
    dimensions: int | None = None
    prefix: str = ""

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def family(self) -> str:
        return str(self.checkpoint.config["model_type"])


class _Module(BaseModel):
    """An entry of sentence-transformers' modules.json."""

    path: str
    type: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


class _TextOptions(BaseModel):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False


def read_encoder(checkpoint: Checkpoint, task: EncoderTask, settings: Settings) -> EncoderSpec:
    """Raises for an encoder that we would not compute as its makers do."""
    if problem := _why_unsupported(checkpoint, task):
        raise _refusal(checkpoint, task, problem)
    check_config(checkpoint)
    config = checkpoint.config
    if config["model_type"] == "nomic_bert":
        config = config | nomic_config(checkpoint)
    max_tokens, lowercases = _max_tokens(checkpoint, config), _text_options(checkpoint).do_lower_case
    spec = EncoderSpec(checkpoint, config, task, max_tokens, settings.dtype, lowercases)
    return spec if task == "rerank" else _with_embedding_head(spec, settings.pooling)


def _with_embedding_head(spec: EncoderSpec, given_pooling: Pooling | None) -> EncoderSpec:
    """Add what turns hidden states into one vector. `given_pooling` is the user's, and comes first."""
    checkpoint = spec.checkpoint
    modules = _modules(checkpoint)
    if unknown := next((module for module in modules if module.kind not in _KNOWN_MODULES), None):
        raise _refusal(checkpoint, spec.task, f"it has a {unknown.kind} module")
    pooling = given_pooling or _pooling(checkpoint, modules)
    # MLX conversions keep the dense layers among the main weights, and originals in folders of their own.
    layers: tuple[DenseLayer, ...] = ()
    sizes = _dense_sizes(checkpoint.weight_files, r"dense\.\d+\.weight")
    if not sizes:
        layers = _dense_layers(checkpoint, modules)
        sizes = _dense_sizes([layer.file for layer in layers], r"linear\.weight")
    return replace(
        spec,
        pooling=pooling,
        dense_layers=layers,
        dimensions=sizes[-1] if sizes else spec.config.get("hidden_size"),
        prefix=_default_prompt(checkpoint),
    )


def _why_unsupported(checkpoint: Checkpoint, task: EncoderTask) -> str | None:
    config, families = checkpoint.config, _FAMILIES[task]
    if (family := str(config.get("model_type"))) not in families:
        *others, last = families.values()
        return f"its type is {family}, and mlxserve runs {', '.join(others)} and {last}"
    if (positions := config.get("position_embedding_type") or "absolute") not in ("absolute", "sans_pos"):
        return f"its positions are of the kind {positions}"
    if family == "nomic_bert" and config.get("moe_every_n_layers"):
        return "it is a mixture of experts, like nomic-embed-text-v2-moe, and mlxserve runs v1 and v1.5"
    own_code = config.get("auto_map")
    # Every nomic_bert names its makers' code, which runner/encoders/nomic.py stands in for.
    if family != "nomic_bert" and isinstance(own_code, dict) and "AutoModel" in own_code:
        return "it has layers of its own, in Python code"
    if family == "gemma3_text" and not config.get("use_bidirectional_attention"):
        return "it is a Gemma whose attention is not bidirectional"
    if task == "rerank" and not _gives_one_score(checkpoint):
        return "it is neither a BERT-like classifier with one label nor a Qwen3 language model"
    return None


def _gives_one_score(checkpoint: Checkpoint) -> bool:
    """Qwen3 reranks as a language model that says yes or no, and the other families as classifiers."""
    must_be_classifier = checkpoint.config.get("model_type") != "qwen3"
    return is_classifier(checkpoint) == must_be_classifier and num_labels(checkpoint) == 1


def _max_tokens(checkpoint: Checkpoint, config: Json) -> int:
    """sentence-transformers' own setting comes first, since a vector depends on where its text is cut."""
    positions = config.get("max_position_embeddings")
    positions = int(positions) if _is_finite(positions) else _UNSTATED_LENGTH
    if config.get("model_type") in (
        "xlm-roberta",
        "mpnet",
    ):  # their positions begin after the padding token's
        padding = config.get("pad_token_id")
        positions -= (padding if isinstance(padding, int) else 1) + 1
    by_tokenizer = read_json(checkpoint.folder / "tokenizer_config.json").get("model_max_length")
    stated = _text_options(checkpoint).max_seq_length or by_tokenizer
    return int(min(stated, positions)) if _is_finite(stated) else positions


def _is_finite(value: object) -> TypeGuard[float]:
    """Python reads NaN and Infinity in JSON."""
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def _text_options(checkpoint: Checkpoint) -> _TextOptions:
    file = checkpoint.folder / "sentence_bert_config.json"
    try:
        return _TextOptions.model_validate(read_json(file))
    except ValidationError as failure:
        error = failure.errors()[0]
        raise UnsupportedModel(f"Cannot use {file}: {error['loc'][0]}: {error['msg']}.") from None


def _modules(checkpoint: Checkpoint) -> list[_Module]:
    file = checkpoint.folder / "modules.json"
    if not file.exists():
        return []
    try:
        return TypeAdapter(list[_Module]).validate_python(read_any_json(file))
    except ValidationError:
        raise UnsupportedModel(f"Cannot use {file}: it is not a list of paths and types.") from None


def _pooling(checkpoint: Checkpoint, modules: list[_Module]) -> Pooling:
    declared = next((module.path for module in modules if module.kind == "Pooling"), None)
    file = checkpoint.folder / (declared or "1_Pooling") / "config.json"
    if file.is_file():
        modes = _pooling_modes(config := read_json(file))
        if not config.get("include_prompt", True) and _default_prompt(checkpoint):
            raise _refusal(checkpoint, "embedding", "its pooling leaves out its prompt")
        if len(modes) != 1 or modes[0] not in _POOLINGS:
            raise _refusal(checkpoint, "embedding", f"its pooling is {' and '.join(modes) or 'not stated'}")
        return _POOLINGS[modes[0]]
    if usual := _POOLING_OF_FAMILY.get(checkpoint.config["model_type"]):
        return usual
    # BERTs differ in this, and a wrong guess would spoil an index without a sign.
    setting = f'pooling = "cls" or "mean", as its model card says, under [models."{checkpoint.name}"]'
    raise _incomplete(checkpoint, file, f"write {setting} in the config file")


def _pooling_modes(config: Json) -> list[str]:
    """Older files have a switch for each mode."""
    if mode := config.get("pooling_mode"):
        return list(map(str, mode)) if isinstance(mode, list) else [str(mode)]
    prefix = "pooling_mode_"
    return [key.removeprefix(prefix) for key, is_on in config.items() if key.startswith(prefix) and is_on]


def _dense_layers(checkpoint: Checkpoint, modules: list[_Module]) -> tuple[DenseLayer, ...]:
    layers = []
    for folder in (checkpoint.folder / module.path for module in modules if module.kind == "Dense"):
        for file in (folder / "config.json", folder / "model.safetensors"):
            if not file.is_file():
                raise _incomplete(checkpoint, file)
        config = read_json(folder / "config.json")
        activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
        if config.get("use_residual"):
            raise _refusal(checkpoint, "embedding", "a dense layer of it has a residual connection")
        if activation not in ("Identity", "Tanh"):
            raise _refusal(checkpoint, "embedding", f"a dense layer of it ends in {activation}")
        layers.append(DenseLayer(folder / "model.safetensors", has_tanh=activation == "Tanh"))
    if not layers and checkpoint.config["model_type"] == "gemma3_text":
        raise _incomplete(checkpoint, checkpoint.folder / ("2_Dense" if modules else "modules.json"))
    return tuple(layers)


def _dense_sizes(files: list[Path], pattern: str) -> list[int]:
    """The output size of each layer whose weight has such a name."""
    sizes = []
    for path in files:
        tensors = tensors_in(path)
        for name in filter(re.compile(pattern).fullmatch, sorted(tensors)):
            if not tensors[name].shape:
                raise UnsupportedModel(f"Cannot use {path}: {name} is not a matrix.")
            sizes.append(tensors[name].shape[0])
    return sizes


def _default_prompt(checkpoint: Checkpoint) -> str:
    """sentence-transformers puts this before every text. No app would know to, so we do it too."""
    config = read_json(checkpoint.folder / "config_sentence_transformers.json")
    prompts, name = config.get("prompts"), config.get("default_prompt_name")
    return str(prompts.get(name) or "") if isinstance(prompts, dict) and isinstance(name, str) else ""


def _incomplete(
    checkpoint: Checkpoint, file: Path, advice: str = "use the original model"
) -> UnsupportedModel:
    message = (
        f"{checkpoint.name} lacks {file.relative_to(checkpoint.folder)}, without which its vectors would be "
        f"wrong. `mlxserve pull` repairs a download; for a conversion, {advice}."
    )
    return UnsupportedModel(message)


def _refusal(checkpoint: Checkpoint, task: EncoderTask, problem: str) -> UnsupportedModel:
    message = (
        f"{checkpoint.name} cannot run as {TASK_NAMES[task]}: {problem}. "
        f"For one that can, run: mlxserve pull {SUGGESTED_MODELS[task]}"
    )
    return UnsupportedModel(message)
