"""What the runner is told about a model's drafter."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.files import FileSet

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
    """The drafter's checkpoint. For a head that lies among the target's files, it is the target's."""
    files: tuple[Path, ...]
    """The files that hold the drafter's tensors. A shard holds the target's too."""
    is_required: bool
    """Whether the user asked for it. A drafter that was merely found is left out if it cannot be used."""
    stamps: FileSet = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "stamps", self.checkpoint.files | FileSet.of(self.files))

    @property
    def description(self) -> str:
        return f"the {_NAMES[self.kind]} in {self.checkpoint.name}"
