"""Whether a checkpoint takes pictures, and which tensors are its vision tower's, from its files alone."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlxserve.config.settings import Settings
from mlxserve.core.request import Json
from mlxserve.models.checkpoint import Checkpoint, read_json
from mlxserve.models.shards import TOWER_TENSOR, is_weights_within, tower_names
from mlxserve.models.tensorfile import TensorLocation, locate_tensors
from mlxserve.system import extras

FamilyName = Literal["qwen", "gemma3", "gemma", "gemma_unified", "smolvlm"]

_FAMILIES: dict[str, FamilyName] = {
    "qwen3_5": "qwen",
    "qwen3_5_moe": "qwen",
    "gemma3": "gemma3",
    "gemma4": "gemma",
    "gemma4_unified": "gemma_unified",
    "idefics3": "smolvlm",
}
_FAMILIES_IN_WORDS = "Qwen3.5, 3.6 and 3.8, Gemma 3 and 4, and SmolVLM"
_FLOATS = ("F32", "F16", "BF16")


@dataclass(frozen=True, eq=False)
class VisionSpec:
    checkpoint: Checkpoint
    family: FamilyName
    image_tokens: int | None
    """The value of --image-tokens."""
    tensors: dict[str, TensorLocation]
    """The tower's tensors, by their names in the files."""
    files: tuple[Path, ...]

    def weight_bytes(self, float_size: int) -> int:
        """The tower's size once it is cast to its language model's precision."""
        tensors = self.tensors.values()
        return sum(math.prod(at.shape) * float_size if at.dtype in _FLOATS else at.size for at in tensors)

    @property
    def processor_config(self) -> Json:
        """Older checkpoints have a file for the image processor, and newer ones a section."""
        whole = read_json(self.checkpoint.folder / "processor_config.json")
        own = read_json(self.checkpoint.folder / "preprocessor_config.json")
        return own | (whole.get("image_processor") or {})


@dataclass(frozen=True)
class NoVision:
    reason: str
    """It is written after a colon in an error message, so it does not start a sentence."""


def find_vision(checkpoint: Checkpoint, settings: Settings) -> VisionSpec | NoVision:
    name, model_type = checkpoint.name, str(checkpoint.config.get("model_type"))
    if not checkpoint.config.get("vision_config"):
        return NoVision(f"{name} reads only text.")
    if settings.no_vision:
        return NoVision("the server runs with --no-vision.")
    if settings.shard:
        return NoVision("pictures do not work with --shard.")
    if model_type not in _FAMILIES or checkpoint.config.get("model_file"):
        return NoVision(
            f"mlxserve serves only text with {name}, whose type is {model_type}. "
            f"Pictures work with {_FAMILIES_IN_WORDS}."
        )
    files = (*checkpoint.weight_files, *checkpoint.tower_files)
    by_file = {file: tensors for file in files if (tensors := _tower_tensors(file))}
    if not by_file:
        return NoVision(_why_no_tower(checkpoint))
    if extras.lacks_mlx_vlm():
        return NoVision(
            "pictures need mlxserve's vision extra. "
            f"Run `{extras.mlx_vlm_install_command()}`, and restart the server."
        )
    tensors = {name: at for found in by_file.values() for name, at in found.items()}
    return VisionSpec(checkpoint, _FAMILIES[model_type], settings.image_tokens, tensors, tuple(by_file))


def name_in_tower(tensor: str) -> str:
    """Publishers and converters name the same tensors differently."""
    found = TOWER_TENSOR.fullmatch(tensor)
    assert found
    return re.sub(r"^visual\.", "vision_tower.", found[1])


def _why_no_tower(checkpoint: Checkpoint) -> str:
    name = checkpoint.name
    file = next(iter(tower_names(checkpoint.folder, checkpoint.config)), None)
    if file is None:
        return f"{name} was converted without its vision weights. Use a conversion that has them."
    if not is_weights_within(file):
        return f"{name} puts its vision weights in {file!r}, which is not a safetensors file in its folder."
    return (
        f"the vision weights of {name} belong in {file}, which is missing or damaged. "
        "If the model's repository has it, `mlxserve pull` fetches it."
    )


def _tower_tensors(path: Path) -> dict[str, TensorLocation]:
    try:
        tensors = locate_tensors(path)
    except (OSError, ValueError):  # loading the model, or `_why_no_tower`, names the file
        return {}
    return {name: at for name, at in tensors.items() if TOWER_TENSOR.fullmatch(name)}
