"""Qwen3.5 and its successors. A picture's tokens have positions on three axes (M-RoPE).

The token in row y and column x of a picture that begins at position p stands at (p, p + y, p + x). Text has
the same position on all three, and resumes at p plus the picture's longer side.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import numpy as np

from mlxserve.cache.adapters import Arrays
from mlxserve.core.pictures import PictureLayout
from mlxserve.runner.patches.vision import rotating_with
from mlxserve.runner.vision.family import DEFAULT_IMAGE_TOKENS, Family, Row

if TYPE_CHECKING:
    from PIL.Image import Image

Rope = Callable[..., mx.array]

_AXES = 3
_DEFAULT_SECTIONS = (11, 11, 10)


class Qwen(Family):
    @property
    def patches_per_token(self) -> int:
        return int(self.config["vision_config"].get("spatial_merge_size", 2)) ** 2

    @cached_property
    def _processor(self) -> Any:
        from mlx_vlm.models.qwen3_vl.processing_qwen3_vl import Qwen3VLImageProcessor

        processor = Qwen3VLImageProcessor(**self.spec.processor_config)
        pixels_per_token = (processor.patch_size * processor.merge_size) ** 2
        most = (self.spec.image_tokens or DEFAULT_IMAGE_TOKENS) * pixels_per_token
        processor.max_pixels = min(processor.max_pixels, most)
        processor.min_pixels = min(processor.min_pixels, most)
        return processor

    def layout(self, width: int, height: int) -> PictureLayout:
        side = self._processor.patch_size * self._processor.merge_size
        rows, columns = (pixels // side for pixels in self._processor._resolved_size(height, width, side))
        return PictureLayout(
            opening=(self.config["vision_start_token_id"],),
            tokens=(self.image_token,) * (rows * columns),
            closing=(self.config["vision_end_token_id"],),
            grid=(rows, columns),
            num_patches=rows * columns * self.patches_per_token,
        )

    def tiles(self, image: "Image") -> Sequence[Any]:
        return [self._processor([image])]

    def build_tower(self) -> dict[str, Any]:
        from mlx_vlm.models.qwen3_5 import VisionConfig, VisionModel

        return {"vision_tower": VisionModel(VisionConfig.from_dict(self.config["vision_config"]))}

    def fit_tensors(self, tower: Any, tensors: Arrays) -> Arrays:
        return dict(tower.vision_tower.sanitize(tensors))

    def blocks(self, tower: Any) -> Sequence[Any]:
        return list(tower.vision_tower.blocks)

    def features(self, tower: Any, tile: Any, dtype: mx.Dtype) -> mx.array:
        pixels, grid = mx.array(tile["pixel_values"]).astype(dtype), mx.array(tile["image_grid_thw"])
        features: mx.array = tower.vision_tower(pixels, grid)[0]
        return features

    def attending(self, trunk: Any, rows: list[Row]) -> contextlib.AbstractContextManager[None]:
        layers = [layer.self_attn for layer in trunk.layers if not layer.is_linear]
        if rows[0].picture:
            axes = self._axis_of_each_dimension(layers[0].head_dim, layers[0].rope.dims)
            rotate = partial(_rotate_on_axes, positions=mx.array(_positions(rows[0])), axes=mx.array(axes))
        else:
            rotate = partial(_rotate_from, first=mx.array([_first_position(row, row.start) for row in rows]))
        return rotating_with(rotate, layers)

    def _axis_of_each_dimension(self, head_size: int, num_rotated: int) -> np.ndarray:
        """Which axis rotates each dimension of a head.

        The axes take the frequencies in turn, until each has as many as its section says. Every frequency
        rotates two dimensions.
        """
        rope = self.spec.checkpoint.text_config.get("rope_parameters") or {}
        sections = np.array(rope.get("mrope_section") or _DEFAULT_SECTIONS)
        frequencies = np.arange(num_rotated // 2)
        turn = frequencies % _AXES
        axes = np.where(frequencies < _AXES * sections[turn], turn, 0)
        return np.pad(np.tile(axes, 2), (0, head_size - num_rotated))


def _first_position(row: Row, index: int) -> int:
    """The position of the token at `index`, which must be text or the first token of a picture."""
    grids = (picture.layout.grid for picture in row.pictures if picture.end <= index)
    return index - sum(rows * columns - max(rows, columns) for rows, columns in grids)


def _positions(row: Row) -> np.ndarray:
    picture = row.picture
    assert picture
    y, x = np.divmod(np.arange(row.width) + row.start - picture.start, picture.layout.grid[1])
    return np.array(_first_position(row, picture.start) + np.stack([0 * y, y, x]), np.int32)


def _rotate_from(rope: Rope, heads: mx.array, *, first: mx.array, **_: Any) -> mx.array:
    return rope(heads, offset=first)


def _rotate_on_axes(
    rope: Rope, heads: mx.array, *, positions: mx.array, axes: mx.array, **_: Any
) -> mx.array:
    """Rotate with the model's own rope, to keep its scaling. Each token becomes a row with an offset."""
    by_token = heads.swapaxes(0, 2)
    time, down, across = (rope(by_token, offset=offsets) for offsets in positions)
    return mx.where(axes == 0, time, mx.where(axes == 1, down, across)).swapaxes(0, 2)
