"""Which drafter a model has or was given, from configs and file headers alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.tensorfile import read_header

Kind = Literal["mtp", "dflash", "assistant", "model"]

_SIDECARS = ("mtp.safetensors", "mtp/weights.safetensors", "model-mtp.safetensors", "optiq/mtp.safetensors")
_NAMES = {
    "mtp": "MTP head",
    "dflash": "DFlash drafter",
    "assistant": "Gemma assistant",
    "model": "draft model",
}


@dataclass(frozen=True, eq=False)
class DrafterSpec:
    kind: Kind
    checkpoint: Checkpoint
    """The target itself, for a head that lies among its files."""
    files: tuple[Path, ...]
    """Those that hold the drafter's tensors. A shard has the target's too."""
    is_required: bool
    """The user asked for it. One that was merely found is left out if it cannot be used."""

    @property
    def description(self) -> str:
        return f"the {_NAMES[self.kind]} in {self.checkpoint.name}"


def named_drafter(drafter: Checkpoint, target: Checkpoint) -> DrafterSpec:
    config = drafter.config
    kind: Kind = "model"
    if "dflash_config" in config:
        kind = "dflash"
    elif config.get("model_type") == "qwen3_5_mtp":
        kind = "mtp"
    elif config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant"):
        kind = "assistant"
    return DrafterSpec(kind, drafter, tuple(drafter.weight_files), is_required=True)


def own_head(target: Checkpoint, *, is_required: bool) -> DrafterSpec | None:
    sidecars = [target.folder / name for name in _SIDECARS if (target.folder / name).is_file()]
    files = sidecars[:1] or [file for file in target.weight_files if _has_head(file)]
    return DrafterSpec("mtp", target, tuple(files), is_required) if files else None


def _has_head(path: Path) -> bool:
    with path.open("rb") as file:
        return any("mtp" in name.split(".") for name in read_header(file)[1])
