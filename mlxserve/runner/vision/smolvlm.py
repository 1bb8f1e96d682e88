"""SmolVLM. A picture is cut into square tiles, and a last tile shows the whole of it."""

from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import mlx.core as mx

from mlxserve.cache.adapters import Arrays
from mlxserve.core.pictures import PictureLayout
from mlxserve.runner.vision.family import DEFAULT_IMAGE_TOKENS, Family

if TYPE_CHECKING:
    from PIL.Image import Image


class SmolVlm(Family):
    @property
    def patches_per_token(self) -> int:
        return int(self.config.get("scale_factor", 2)) ** 2

    @cached_property
    def _processor(self) -> Any:
        """mlx-vlm has no processor of its own for SmolVLM, and also uses this one from transformers."""
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        return Idefics3ImageProcessorPil.from_dict(self.spec.processor_config)

    @property
    def _patches_in_a_tile(self) -> int:
        tile = self._processor.max_image_size["longest_edge"]
        patch = self.config["vision_config"]["patch_size"]
        return int(tile // patch) ** 2

    @property
    def _tokens_in_a_tile(self) -> int:
        return self._patches_in_a_tile // self.patches_per_token

    def layout(self, width: int, height: int) -> PictureLayout:
        from mlx_vlm.models.idefics3.processing_idefics3 import get_image_prompt_string

        options = self._options(width, height)
        _, rows, columns = self._processor.get_number_of_image_patches(height, width, options)
        text = get_image_prompt_string(
            rows, columns, self._tokens_in_a_tile, "<fake_token_around_image>", "<image>", "<global-img>"
        )
        tokens = tuple(self.vocabulary.encode(text))
        start, end = tokens.index(self.image_token), len(tokens) - tokens[::-1].index(self.image_token)
        return PictureLayout(
            tokens[:start], tokens[start:end], tokens[end:], (rows, columns), self._patches_in_a_tile
        )

    def tiles(self, image: "Image") -> Sequence[Any]:
        return list(self._processor([[image]], **self._options(*image.size))["pixel_values"][0])

    def _options(self, width: int, height: int) -> dict[str, Any]:
        """The longest edge at which the picture's tiles are within the limit on its tokens."""
        tile = self._processor.max_image_size["longest_edge"]
        most_tiles = (self.spec.image_tokens or DEFAULT_IMAGE_TOKENS) // self._tokens_in_a_tile
        for edge in range(self._processor.size["longest_edge"], tile, -tile):
            options = {"size": {"longest_edge": edge}}
            if self._processor.get_number_of_image_patches(height, width, dict(options))[0] <= most_tiles:
                return options
        return {"do_image_splitting": False}

    def build_tower(self) -> dict[str, Any]:
        from mlx_vlm.models.idefics3 import VisionConfig, VisionModel
        from mlx_vlm.models.idefics3.idefics3 import Idefics3Connector

        vision = VisionConfig.from_dict(self.config["vision_config"])
        text = SimpleNamespace(hidden_size=self.spec.checkpoint.text_config["hidden_size"])
        config = SimpleNamespace(
            vision_config=vision, text_config=text, scale_factor=self.config.get("scale_factor", 2)
        )
        return {"vision_model": VisionModel(vision), "connector": Idefics3Connector(config)}

    def fit_tensors(self, tower: Any, tensors: Arrays) -> Arrays:
        return dict(tower.vision_model.sanitize(tensors))

    def blocks(self, tower: Any) -> Sequence[Any]:
        return list(tower.vision_model.encoder.layers)

    def features(self, tower: Any, tile: Any, dtype: mx.Dtype) -> mx.array:
        pixels = mx.array(tile).astype(dtype).transpose(1, 2, 0)[None]
        features: mx.array = tower.connector(tower.vision_model(pixels)[0])[0]
        return features
