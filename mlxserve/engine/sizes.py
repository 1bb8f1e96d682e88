"""What a model's weights, contexts and passes take in memory. All of it is known before a weight is read."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mlxserve.cache.footprint import Footprint
from mlxserve.core.pictures import PlacedPicture

MIN_WIDTH = 8
"""Every running request has the memory for a pass of this many tokens. A wider one uses what is free."""


@dataclass(frozen=True)
class TowerSizes:
    """Of a vision tower."""

    weight_bytes: int = 0
    """With the features that it keeps of recent pictures."""
    token_bytes: int = 0
    """For each token of a picture: its pixels and its features."""
    patch_bytes: int = 0
    score_bytes: int = 0
    """For each pair of patches."""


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
    tower: TowerSizes = field(default_factory=TowerSizes)

    def pass_bytes(self, width: int, length: int, *, samples: bool = False) -> int:
        """Of one row, whose context is `length` tokens long afterwards."""
        scored = min(width, MIN_WIDTH) if self.fuses_attention else width
        return (
            width * (self.activation_bytes + samples * self.logit_bytes) + scored * length * self.score_bytes
        )

    def picture_bytes(self, picture: PlacedPicture) -> int:
        """To encode it, and then to feed it."""
        tower, patches, length = self.tower, picture.layout.num_patches, picture.end - picture.start
        encoding = patches * (tower.patch_bytes + patches * tower.score_bytes)
        feeding = self.pass_bytes(length, picture.end) if picture.layout.is_indivisible else 0
        return length * tower.token_bytes + max(encoding, feeding)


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
