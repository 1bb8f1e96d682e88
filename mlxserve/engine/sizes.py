"""What a model's weights, contexts and passes take in memory. All of it is known before a weight is read."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mlxserve.cache.footprint import Footprint
from mlxserve.core.pictures import PlacedPicture

MIN_WIDTH = 8
"""Every running request has the memory for a pass of this many tokens. A wider one uses what is free."""
EXPANDING_WIDTH = 128
"""From this width on, latent attention expands its cache. Narrower passes are quicker without."""


@dataclass(frozen=True)
class TowerSizes:
    """The memory that a vision tower takes."""

    weight_bytes: int = 0
    """This includes the features that it keeps of recent pictures."""
    token_bytes: int = 0
    """The pixels and features of each token of a picture."""
    patch_bytes: int = 0
    score_bytes: int = 0
    """The attention scores of each pair of patches."""


@dataclass(frozen=True)
class ModelSizes:
    """The memory that a model takes, together with its drafter."""

    weight_bytes: int = 0
    context: Footprint = field(default_factory=Footprint)
    snapshot: Footprint = field(default_factory=Footprint)
    """The part of `context` that a snapshot copies: the layers that cannot be cut at any token."""
    activation_bytes: int = 0
    """The activations of each position of a pass."""
    logit_bytes: int = 0
    """The logits of each position of a pass that samples."""
    score_bytes: int = 0
    """The attention scores of each position of a pass with each token before it."""
    expansion_bytes: int = 0
    """The keys and values that latent attention makes of each token of the context, in a wide pass."""
    expanding_width: int = EXPANDING_WIDTH
    fuses_attention: bool = False
    """Fused attention holds no scores, except in passes of up to `MIN_WIDTH` tokens."""
    tower: TowerSizes = field(default_factory=TowerSizes)

    def pass_bytes(self, width: int, length: int, *, samples: bool = False) -> int:
        """The memory for one row of `width` tokens, whose context is `length` tokens long afterwards."""
        scored = min(width, MIN_WIDTH) if self.fuses_attention else width
        for_context = scored * self.score_bytes + (width >= self.expanding_width) * self.expansion_bytes
        return width * (self.activation_bytes + samples * self.logit_bytes) + length * for_context

    def picture_bytes(self, picture: PlacedPicture) -> int:
        """The memory to encode a picture, and then to feed its tokens to the model."""
        tower, patches, length = self.tower, picture.layout.num_patches, picture.end - picture.start
        encoding = patches * (tower.patch_bytes + patches * tower.score_bytes)
        feeding = self.pass_bytes(length, picture.end) if picture.layout.is_indivisible else 0
        return length * tower.token_bytes + max(encoding, feeding)


@dataclass(frozen=True)
class Workspace:
    """The memory that is free for the next pass. The default has no limit."""

    sizes: ModelSizes = field(default_factory=ModelSizes)
    free_bytes: Callable[[], int] = int
    """This is a function because the sum is costly, and most steps do not need it."""

    def fit(self, width: int, start: int, *, rows: int = 1, samples: bool = False) -> int:
        """`width`, halved until a pass that begins `start` tokens into its contexts fits."""
        while width > MIN_WIDTH:
            needed = rows * self.sizes.pass_bytes(width, start + width, samples=samples)
            if needed <= max(0, self.free_bytes()):
                break
            width = max(MIN_WIDTH, width // 2)
        return width
