"""Gemma 4. In the large models, a picture's tokens see each other both ways, in the sliding layers only."""

import contextlib
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import mlx.core as mx

from mlxserve.cache.adapters import Arrays
from mlxserve.core.pictures import PictureLayout
from mlxserve.runner.patches.vision import gemma_attending_both_ways, mended_gemma_tower
from mlxserve.runner.vision.family import Family, Row

if TYPE_CHECKING:
    from PIL.Image import Image

_TRAINED_TOKEN_LIMITS = (70, 140, 280, 560, 1120)
_CLIPPING = ("input_max", "input_min", "output_max", "output_min")


class Gemma(Family):
    default_attention: str | None = None
    """What a config without `use_bidirectional_attention` means."""

    @property
    def patches_per_token(self) -> int:
        return int(self.config["vision_config"].get("pooling_kernel_size", 3)) ** 2

    def _new_processor(self) -> Any:
        from mlx_vlm.models.gemma4.processing_gemma4 import Gemma4ImageProcessor

        return Gemma4ImageProcessor(**self.spec.processor_config)

    @cached_property
    def _processor(self) -> Any:
        processor = self._new_processor()
        if most := self.spec.image_tokens:
            processor.max_soft_tokens = max(limit for limit in _TRAINED_TOKEN_LIMITS if limit <= most)
        return processor

    @property
    def _is_bidirectional(self) -> bool:
        text = self.spec.checkpoint.text_config
        return bool(text.get("use_bidirectional_attention", self.default_attention) == "vision")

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
        with mended_gemma_tower(tower.vision_tower):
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
        return gemma_attending_both_ways(trunk)
