"""Gemma 4. In the large models, a picture's tokens see each other both ways, in the sliding layers only."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import mlx.core as mx
from mlx_lm.models.base import create_attention_mask

from mlxserve.cache.adapters import Arrays
from mlxserve.core.pictures import PictureLayout
from mlxserve.runner import hooks
from mlxserve.runner.vision.family import Family, Row

if TYPE_CHECKING:
    from PIL.Image import Image

_TRAINED_TOKEN_LIMITS = (70, 140, 280, 560, 1120)
_CLIPPING = ("input_max", "input_min", "output_max", "output_min")


class Gemma(Family):
    @property
    def patches_per_token(self) -> int:
        return int(self.config["vision_config"].get("pooling_kernel_size", 3)) ** 2

    @cached_property
    def _processor(self) -> Any:
        from mlx_vlm.models.gemma4.processing_gemma4 import Gemma4ImageProcessor

        processor = Gemma4ImageProcessor(**self.spec.processor_config)
        if most := self.spec.image_tokens:
            processor.max_soft_tokens = max(limit for limit in _TRAINED_TOKEN_LIMITS if limit <= most)
        return processor

    @property
    def _is_bidirectional(self) -> bool:
        return self.spec.checkpoint.text_config.get("use_bidirectional_attention") == "vision"

    def layout(self, width: int, height: int) -> PictureLayout:
        from mlx_vlm.models.gemma4.processing_gemma4 import get_aspect_ratio_preserving_size

        patch, pool = self._processor.patch_size, self._processor.pooling_kernel_size
        most_patches = self._processor.max_soft_tokens * pool**2
        size = get_aspect_ratio_preserving_size(height, width, patch, most_patches, pool)
        rows, columns = (pixels // (patch * pool) for pixels in size)
        return PictureLayout(
            opening=(self.config["boi_token_id"],),
            tokens=(self.image_token,) * (rows * columns),
            closing=(self.config["eoi_token_id"],),
            grid=(rows, columns),
            num_patches=rows * columns * self.patches_per_token,
            is_indivisible=self._is_bidirectional,
        )

    def tiles(self, image: "Image") -> Sequence[Any]:
        inputs, _ = self._processor([image])
        return [inputs["pixel_values"]]

    def build_tower(self) -> dict[str, Any]:
        from mlx_vlm.models.gemma4 import VisionConfig, VisionModel
        from mlx_vlm.models.gemma4.gemma4 import MultimodalEmbedder

        config = VisionConfig.from_dict(self.config["vision_config"])
        text_width = self.spec.checkpoint.text_config["hidden_size"]
        embedder = MultimodalEmbedder(config.hidden_size, text_width, config.rms_norm_eps)
        return {"vision_tower": VisionModel(config), "embed_vision": embedder}

    def fit_tensors(self, tower: Any, tensors: Arrays) -> Arrays:
        unused = () if tower.vision_tower.config.use_clipped_linears else _CLIPPING
        return {name: tensor for name, tensor in tensors.items() if not name.endswith((*unused, "inv_freq"))}

    def blocks(self, tower: Any) -> Sequence[Any]:
        return list(tower.vision_tower.encoder.layers)

    def features(self, tower: Any, tile: Any, dtype: mx.Dtype) -> mx.array:
        patches, pooler = tower.vision_tower.patch_embedder, tower.vision_tower.pooler
        with (
            hooks.wrapping([patches], "_position_embeddings", partial(_look_up_positions, patches)),
            hooks.wrapping([pooler], "_avg_pool_by_positions", _pool_in_float32),
        ):
            features: mx.array = tower.embed_vision(tower.vision_tower(mx.array(tile)))[0]
        return features

    def embed(
        self, trunk: Any, tokens: mx.array, is_image: mx.array, features: mx.array
    ) -> tuple[mx.array, mx.array]:
        """mlx-lm scales the embeddings that it is given, so the features are divided by that scale first.

        The small models also look up each token in every layer, and expect padding in place of image tokens.
        """
        _, embeddings = super().embed(trunk, tokens, is_image, features / trunk.embed_scale)
        padding = self.spec.checkpoint.text_config.get("pad_token_id") or 0
        return mx.where(is_image, padding, tokens), embeddings

    def attending(self, trunk: Any, rows: list[Row]) -> contextlib.AbstractContextManager[None]:
        if not (self._is_bidirectional and rows[0].picture):
            return contextlib.nullcontext()
        return hooks.wrapping([trunk], "_make_masks", partial(_masks_for_a_picture, trunk))


def _look_up_positions(embedder: Any, _original: Any, positions: mx.array, _padding: mx.array) -> mx.array:
    """mlx-vlm multiplies the table by a one-hot array, which takes up to 2 GB. Our tiles have no padding."""
    table: mx.array = embedder.position_embedding_table
    return table[0, positions[..., 0]] + table[1, positions[..., 1]]


def _pool_in_float32(pool: Callable[..., Any], hidden: mx.array, *arguments: Any) -> Any:
    """The scaling that follows the pooling can overflow float16."""
    return pool(hidden.astype(mx.float32), *arguments)


def _masks_for_a_picture(
    trunk: Any, make_masks: Callable[..., list[Any]], hidden: mx.array, caches: list[Any]
) -> list[Any]:
    """Masks for a pass of exactly one picture, whose tokens also attend to its later tokens.

    The sliding window limits only how far back they attend.
    """
    is_sliding = [layer.layer_type == "sliding_attention" for layer in trunk.layers]
    cache = caches[is_sliding.index(True)]
    causal = create_attention_mask(hidden, cache, window_size=trunk.window_size, return_array=True)
    width, num_keys = causal.shape[-2:]
    both_ways = causal | (mx.arange(num_keys) > mx.arange(num_keys - width, num_keys)[:, None])
    return [
        both_ways if slides else mask
        for slides, mask in zip(is_sliding, make_masks(hidden, caches), strict=True)
    ]
