"""What the runner is told about a model's drafter."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlxserve.models.checkpoint import Checkpoint

Kind = Literal["mtp", "dflash", "assistant", "model"]

_NAMES: dict[Kind, str] = {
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
