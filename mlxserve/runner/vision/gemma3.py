"""Gemma 3. Every picture is scaled to one square, and its tokens see each other both ways in every layer."""

import contextlib
import math
import re
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import mlx.core as mx

from mlxserve.cache.adapters import Arrays
from mlxserve.core.pictures import PictureLayout
from mlxserve.runner.patches.vision import gemma3_attending_both_ways
from mlxserve.runner.vision.family import Family, Row

if TYPE_CHECKING:
    from PIL.Image import Image

_SIGLIP = re.compile(r"^vision_tower\.(vision_model\.)?")  # transformers 5 dropped the inner level


class Gemma3(Family):
    margin = "\n\n"

    @property
    def image_token(self) -> int:
        return int(self.config["image_token_index"])

    @property
    def _num_tokens(self) -> int:
        return int(self.config.get("mm_tokens_per_image", 256))

    @property
    def patches_per_token(self) -> int:
        vision = self.config["vision_config"]
        return int(vision.get("image_size", 224) // vision.get("patch_size", 16)) ** 2 // self._num_tokens

    @cached_property
    def _processor(self) -> Any:
        """The tower takes only its own size, whatever the processor's file says."""
        from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

        side = self.config["vision_config"].get("image_size", 224)
        fixed = {"size": {"height": side, "width": side}, "do_pan_and_scan": False}
        return Gemma3ImageProcessorPil.from_dict(self.spec.processor_config | fixed)

    def layout(self, width: int, height: int) -> PictureLayout:
        return PictureLayout(
            opening=(self.config["boi_token_index"],),
            tokens=(self.image_token,) * self._num_tokens,
            closing=(self.config["eoi_token_index"],),
            grid=(math.isqrt(self._num_tokens), math.isqrt(self._num_tokens)),
            num_patches=self._num_tokens * self.patches_per_token,
            is_indivisible=True,
        )

    def tiles(self, image: "Image") -> Sequence[Any]:
        return list(self._processor([image])["pixel_values"])

    def build_tower(self) -> dict[str, Any]:
        from mlx_vlm.models.gemma3 import VisionConfig, VisionModel
        from mlx_vlm.models.gemma3.gemma3 import Gemma3MultiModalProjector

        vision = VisionConfig.from_dict(self.config["vision_config"])
        width = self.spec.checkpoint.text_config["hidden_size"]
        text = SimpleNamespace(hidden_size=width, mm_tokens_per_image=self._num_tokens)
        tower = VisionModel(vision)
        tower.vision_model.post_layernorm.eps = vision.layer_norm_eps  # mlx-vlm 0.8.6 leaves the default
        projector = Gemma3MultiModalProjector(SimpleNamespace(vision_config=vision, text_config=text))
        return {"vision_tower": tower, "multi_modal_projector": projector}

    def fit_tensors(self, tower: Any, tensors: Arrays) -> Arrays:
        renamed = {_SIGLIP.sub("vision_tower.vision_model.", name): each for name, each in tensors.items()}
        return dict(tower.vision_tower.sanitize(renamed))

    def blocks(self, tower: Any) -> Sequence[Any]:
        return list(tower.vision_tower.vision_model.encoder.layers)

    def features(self, tower: Any, tile: Any, dtype: mx.Dtype) -> mx.array:
        pixels = mx.array(tile).astype(dtype).transpose(1, 2, 0)[None]
        features: mx.array = tower.multi_modal_projector(tower.vision_tower(pixels)[0])[0]
        return features

    def embed(
        self, trunk: Any, tokens: mx.array, is_image: mx.array, features: mx.array
    ) -> tuple[mx.array, mx.array]:
        """mlx-lm scales the embeddings that it is given, by a number that it rounds to bfloat16."""
        scale = mx.array(trunk.args.hidden_size**0.5, mx.bfloat16).astype(features.dtype)
        return super().embed(trunk, tokens, is_image, features / scale)

    def attending(self, trunk: Any, rows: list[Row]) -> contextlib.AbstractContextManager[None]:
        return gemma3_attending_both_ways(trunk) if rows[0].picture else contextlib.nullcontext()
