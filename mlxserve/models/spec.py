"""What a model is for and what it can do. It comes from the files alone, since apps want lists quickly."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from mlxserve.config.settings import Settings
from mlxserve.core.encoders import EncoderTask, Task
from mlxserve.errors import MlxserveError, UnsupportedModel
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.context import context_length
from mlxserve.models.drafters.formats import drafter_format
from mlxserve.models.encoders.spec import EncoderSpec, read_encoder
from mlxserve.models.encoders.task import task_in_files
from mlxserve.models.files import FileSet
from mlxserve.models.vision import NoVision, VisionSpec, find_vision
from mlxserve.thinking.protocols import PROTOCOLS

FindObstacle = Callable[[Checkpoint], str | None]
"""Why an architecture cannot be loaded. Only the runner can say, since that imports MLX."""

_FLOAT_NAMES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
# A template thinks if it has the usual switch, or is one of these that mlx-lm implements in Python.
_SIGNS_OF_THINKING = ("enable_thinking", "deepseek_v32", "muse_spark")


@dataclass(frozen=True, eq=False)
class ModelSpec:
    checkpoint: Checkpoint
    settings: Settings
    """With the model's section applied."""
    task: Task
    encoder: EncoderSpec | None = None
    seems_to_think: bool = False

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def quantization(self) -> str:
        return quantization_of(self.checkpoint)

    @property
    def context_length(self) -> int:
        return self.encoder.max_tokens if self.encoder else context_length(self.checkpoint, self.settings)

    @cached_property
    def vision(self) -> VisionSpec | NoVision:
        return find_vision(self.checkpoint, self.settings)

    @property
    def sees(self) -> bool:
        return isinstance(self.vision, VisionSpec)

    @property
    def capabilities(self) -> list[str]:
        """Under Ollama's names for them. Tools work with any template."""
        if self.task != "chat":
            return ["completion" if self.task == "base" else self.task]
        abilities = {"completion": True, "vision": self.sees, "tools": True, "thinking": self.seems_to_think}
        return [name for name, is_there in abilities.items() if is_there]


@dataclass(frozen=True)
class Unusable:
    """Something on the disk that looks like a model, and why it cannot run."""

    name: str
    error: MlxserveError


@dataclass(frozen=True, eq=False)
class OpenModel:
    """A model whose tokenizer has been read, but none of its weights. Its requests share one."""

    spec: ModelSpec
    files: FileSet
    """All that is loaded for it must come from these, as they were when it was opened."""

    @property
    def name(self) -> str:
        return self.spec.name

    @cached_property
    def key(self) -> str:
        """Its identity. With other files it is another model, and shares nothing with this one."""
        return f"{self.name}@{self.files.digest[:16]}"

    @property
    def checkpoint(self) -> Checkpoint:
        return self.spec.checkpoint

    @property
    def settings(self) -> Settings:
        return self.spec.settings


def describe(
    checkpoint: Checkpoint,
    settings: Settings,
    find_obstacle: FindObstacle | None = None,
    task: EncoderTask | None = None,
) -> ModelSpec:
    """Raises if the model cannot run. `settings` are its own. `task` counts if its files do not say."""
    name = checkpoint.name
    if drafter := drafter_format(checkpoint.config):
        raise UnsupportedModel(f"{name} is not a chat model. It is {drafter.purpose}.")
    if settings.adapter_path:
        checkpoint = checkpoint.with_adapter(settings.adapter_path, name)
    task = task_in_files(checkpoint) or settings.task or task
    if checkpoint.adapter and (other := _excluded_by_an_adapter(settings, task)):
        raise UnsupportedModel(
            f"The adapter in {checkpoint.adapter.folder} cannot be combined with {other}. "
            "Merge it into its model with mlx_lm.fuse, and serve that."
        )
    if task:
        return ModelSpec(checkpoint, settings, task, read_encoder(checkpoint, task, settings))
    if find_obstacle and (obstacle := find_obstacle(checkpoint)):
        raise UnsupportedModel(f"{name} cannot run: {obstacle}.")
    template = checkpoint.template_text
    if own_file := settings.chat_template:
        checkpoint = replace(checkpoint, files=checkpoint.files | FileSet.of([own_file]))
        template = own_file.read_text("utf-8", "replace") if own_file.is_file() else ""
    thinks = bool(settings.think_start) or _shows_thinking(template)
    return ModelSpec(checkpoint, settings, "chat" if template or own_file else "base", seems_to_think=thinks)


def quantization_of(checkpoint: Checkpoint) -> str:
    config = checkpoint.text_config
    match config.get("quantization") or config.get("quantization_config"):
        case {"mode": str(mode)} if mode != "affine":
            return mode.upper()
        case {"bits": int(bits)}:
            return f"Q{bits}"
        case {"quant_method": str(method)}:
            return method.upper()
    return _FLOAT_NAMES.get(str(config.get("dtype") or config.get("torch_dtype")), "")


def _excluded_by_an_adapter(settings: Settings, task: EncoderTask | None) -> str | None:
    excluded = {"an encoder": task, "--stream-experts": settings.stream_experts, "--shard": settings.shard}
    return next((name for name, is_asked_for in excluded.items() if is_asked_for), None)


def _shows_thinking(template: str) -> bool:
    has_sign = any(sign in template for sign in _SIGNS_OF_THINKING)
    return has_sign or any(known.appears_in(template) for known in PROTOCOLS)
