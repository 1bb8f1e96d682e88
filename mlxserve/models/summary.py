"""What listings say of a model. It comes from the files alone: apps wait only seconds for a list."""

from dataclasses import dataclass

from mlxserve.config.settings import Settings
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.context import context_length
from mlxserve.models.encoders.spec import max_tokens
from mlxserve.models.encoders.task import task_of
from mlxserve.models.vision import VisionSpec, find_vision
from mlxserve.thinking.protocols import PROTOCOLS

_FLOAT_NAMES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
# A template thinks if it has the usual switch, or is one of these that mlx-lm implements in Python.
_SIGNS_OF_THINKING = ("enable_thinking", "deepseek_v32", "muse_spark")


@dataclass(frozen=True)
class ModelSummary:
    name: str
    size: int
    quantization: str
    context_length: int
    capabilities: tuple[str, ...]


def summarize(checkpoint: Checkpoint, settings: Settings) -> ModelSummary:
    """`settings` are the model's own."""
    if task := task_of(checkpoint, settings):
        quantization = _quantization(checkpoint)
        return ModelSummary(checkpoint.name, checkpoint.size, quantization, max_tokens(checkpoint), (task,))
    return ModelSummary(
        checkpoint.name,
        checkpoint.size,
        _quantization(checkpoint),
        context_length(checkpoint, settings),
        capabilities(thinks=_seems_to_think(checkpoint, settings), sees=sees(checkpoint, settings)),
    )


def capabilities(*, thinks: bool, sees: bool) -> tuple[str, ...]:
    """The capabilities under Ollama's names for them. Tools work with any template."""
    abilities = {"completion": True, "vision": sees, "tools": True, "thinking": thinks}
    return tuple(name for name, is_there in abilities.items() if is_there)


def sees(checkpoint: Checkpoint, settings: Settings) -> bool:
    return isinstance(find_vision(checkpoint, settings), VisionSpec)


def _seems_to_think(checkpoint: Checkpoint, settings: Settings) -> bool:
    own_file = settings.chat_template
    template = own_file.read_text("utf-8", "replace") if own_file and own_file.is_file() else None
    template = template or checkpoint.template_text
    has_sign = any(sign in template for sign in _SIGNS_OF_THINKING)
    return bool(settings.think_start) or has_sign or any(known.appears_in(template) for known in PROTOCOLS)


def _quantization(checkpoint: Checkpoint) -> str:
    config = checkpoint.text_config
    match config.get("quantization") or config.get("quantization_config"):
        case {"mode": str(mode)} if mode != "affine":
            return mode.upper()
        case {"bits": int(bits)}:
            return f"Q{bits}"
        case {"quant_method": str(method)}:
            return method.upper()
    return _FLOAT_NAMES.get(str(config.get("dtype") or config.get("torch_dtype")), "")
