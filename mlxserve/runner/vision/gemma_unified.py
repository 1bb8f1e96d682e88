"""The Gemma 4 that has no encoder. Each token is one large patch, projected straight from its pixels."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import mlx.core as mx

from mlxserve.cache.adapters import Arrays
from mlxserve.runner.vision.gemma import Gemma

if TYPE_CHECKING:
    from PIL.Image import Image


class GemmaUnified(Gemma):
    default_attention = "vision"

    def _new_processor(self) -> Any:
        from mlx_vlm.models.gemma4_unified import Gemma4UnifiedImageProcessor

        return Gemma4UnifiedImageProcessor(**self.spec.processor_config)

    def tiles(self, image: "Image") -> Sequence[Any]:
        inputs, (count,) = self._processor([image])  # the rest is padding
        return [(inputs["pixel_values"][0, :count], inputs["image_position_ids"][0, :count])]

    def build_tower(self) -> dict[str, Any]:
        from mlx_vlm.models.gemma4.gemma4 import MultimodalEmbedder
        from mlx_vlm.models.gemma4_unified import VisionConfig, VisionEmbedder

        config = VisionConfig.from_dict(self.config["vision_config"])
        text_width = self.spec.checkpoint.text_config["hidden_size"]
        embedder = MultimodalEmbedder(config.output_proj_dims, text_width, config.rms_norm_eps)
        return {"vision_embedder": VisionEmbedder(config), "embed_vision": embedder}

    def fit_tensors(self, tower: Any, tensors: Arrays) -> Arrays:
        return tensors

    def blocks(self, tower: Any) -> Sequence[Any]:
        return []

    def features(self, tower: Any, tile: Any, dtype: mx.Dtype) -> mx.array:
        """The pixels stay in float32, since a sum over a whole patch can overflow float16."""
        features: mx.array = tower.embed_vision(tower.vision_embedder(*map(mx.array, tile)))
        return features
