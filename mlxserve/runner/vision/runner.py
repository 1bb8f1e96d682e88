"""One model's pictures: encoding them for its sequences, and putting their features into its passes."""

from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from mlxserve.cache.prompt_cache import is_exhausted
from mlxserve.core.pictures import PlacedPicture
from mlxserve.engine.sizes import TowerSizes
from mlxserve.runner.batch.batch import Forward
from mlxserve.runner.model import Model
from mlxserve.runner.sequence_state import SequenceState
from mlxserve.runner.vision.family import Family, Row
from mlxserve.runner.vision.tower import Tower
from mlxserve.system import macos

# Recent features are kept, since the prompt cache misses a picture when the text before it changes, as when a
# template drops earlier reasoning.
_MOST_KEPT_BYTES = 512 * 2**20
_KEPT_SHARE_OF_MEMORY = 1 / 32
_ACTIVATION_COPIES = 8
_SCORE_COPIES = 2
_PIXEL_COPIES = 3  # an image processor holds this many in float32 while it scales a picture


class VisionRunner:
    def __init__(self, family: Family, model: Model, capacity: int) -> None:
        self._family, self._model = family, model
        self._dtype: mx.Dtype = getattr(mx, model.dtype)
        self._kept_bytes = min(_MOST_KEPT_BYTES, int(capacity * _KEPT_SHARE_OF_MEMORY))
        self._tower: Tower | None = None

    @property
    def sizes(self) -> TowerSizes:
        spec, float_size = self._family.spec, self._dtype.size
        config = spec.checkpoint.config["vision_config"]
        heads = config.get("num_heads") or config.get("num_attention_heads") or 16
        widest = config.get("intermediate_size") or 4 * config.get("hidden_size", 1024)
        pixels = self._family.patches_per_token * 3 * config.get("patch_size", 16) ** 2
        features = 2 * spec.checkpoint.text_config.get("hidden_size", 4096) * float_size
        return TowerSizes(
            weight_bytes=spec.weight_bytes(float_size) + self._kept_bytes,
            token_bytes=_PIXEL_COPIES * pixels * mx.float32.size + features,
            patch_bytes=_ACTIVATION_COPIES * widest * float_size,
            # Metal fuses the towers' attention, which leaves only a mask.
            score_bytes=float_size * (1 if macos.runs_on_gpu() else 1 + _SCORE_COPIES * heads),
        )

    def encode_slice(self, state: SequenceState, picture: PlacedPicture) -> bool:
        """True once `state` has the picture's features."""
        state.tower_work = state.tower_work or self._encode(state, picture)
        try:
            if not is_exhausted(state.tower_work):
                return False
        except Exception:
            self.drop_tower()  # it may be half loaded
            raise
        state.tower_work = None
        return True

    def drop_tower(self) -> None:
        self._tower = None
        mx.clear_cache()

    def forward_for(self, widths: dict[SequenceState, int]) -> Forward:
        """The forward function for one pass of these rows, which puts in a picture's features."""
        rows = [Row(state.request.pictures, len(state.tokens), width) for state, width in widths.items()]

        def forward(tokens: mx.array, caches: list[object]) -> mx.array:
            embeddings = None
            if rows[0].picture:
                tokens, embeddings = self._embed(next(iter(widths)), rows[0], tokens)
            with self._family.attending(self._model.trunk, rows):
                return self._model.forward(tokens, caches, embeddings)

        return forward

    def _encode(self, state: SequenceState, picture: PlacedPicture) -> Iterator[None]:
        self._tower = self._tower or Tower(self._family, self._dtype, self._kept_bytes)
        state.features = yield from self._tower.encode(picture)

    def _embed(self, state: SequenceState, row: Row, tokens: mx.array) -> tuple[mx.array, mx.array]:
        picture, features = row.picture, state.features
        assert picture and features is not None
        if row.start + row.width == picture.end:
            state.features = None
        is_image = np.array(picture.layout.tokens) == self._family.image_token
        fed = slice(row.start - picture.start, row.start - picture.start + row.width)
        feature_of_each = mx.array(np.cumsum(is_image)[fed] - 1)
        return self._family.embed(
            self._model.trunk, tokens, mx.array(is_image[None, fed]), features[feature_of_each][None]
        )
