"""What a model's weights, contexts and passes take in memory. All of it is known before a weight is read."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mlxserve.cache.footprint import Footprint

MIN_WIDTH = 8
"""Every running request has the memory for a pass of this many tokens. A wider one uses what is free."""


@dataclass(frozen=True)
class ModelSizes:
    """They include the drafter's."""

    weight_bytes: int = 0
    context: Footprint = field(default_factory=Footprint)
    snapshot: Footprint = field(default_factory=Footprint)
    """The layers that cannot be cut at any token."""
    activation_bytes: int = 0
    """For each position of a pass."""
    logit_bytes: int = 0
    """For each position of a pass that samples."""
    score_bytes: int = 0
    """For each position of a pass and each token before it, where attention is not fused."""
    fuses_attention: bool = False
    """Even then, not in the narrowest passes."""

    def pass_bytes(self, width: int, length: int, *, samples: bool = False) -> int:
        """Of one row, whose context is `length` tokens long afterwards."""
        scored = min(width, MIN_WIDTH) if self.fuses_attention else width
        return (
            width * (self.activation_bytes + samples * self.logit_bytes) + scored * length * self.score_bytes
        )


@dataclass(frozen=True)
class Workspace:
    """The memory that is free for the next pass. The default has no limit."""

    sizes: ModelSizes = field(default_factory=ModelSizes)
    free_bytes: Callable[[], int] = int
    """A question, since most steps need not ask."""

    def fit(self, width: int, start: int, *, rows: int = 1, samples: bool = False) -> int:
        """`width`, halved until a pass that begins `start` tokens into its contexts fits."""
        while width > MIN_WIDTH:
            needed = rows * self.sizes.pass_bytes(width, start + width, samples=samples)
            if needed <= max(0, self.free_bytes()):
                break
            width = max(MIN_WIDTH, width // 2)
        return width
