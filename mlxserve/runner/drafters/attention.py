"""A drafter's caches, as mlx-lm's attention layers take them."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import create_attention_mask

from mlxserve.runner.batch.attention import Group, GroupedCache


class CacheTail:
    """A cache of which only the entries from `start` on are attended to."""

    def __init__(self, cache: Any, start: int) -> None:
        self._cache, self._start = cache, start

    @property
    def offset(self) -> int:
        return int(self._cache.offset)

    @property
    def size(self) -> int:
        return self.offset - self._start

    def make_mask(self, width: int, *, return_array: bool = False, window_size: int | None = None) -> Any:
        return create_attention_mask(width, self.size, return_array, window_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        keys, values = self._cache.update_and_fetch(keys, values)
        return keys[:, :, self._start :], values[:, :, self._start :]


def one_group_per_row(count: int, width: int) -> list[Group]:
    """Rows share a drafter's weights in one pass, and each attends to its own cache."""
    return [Group(slice(row, row + 1), [], width) for row in range(count)]


def grouped_by_row(caches: list[CacheTail], width: int) -> GroupedCache:
    """One cache for a pass of several rows. The pass must be given a list with a mask for each row."""
    grouped = GroupedCache(one_group_per_row(len(caches), width), caches)
    grouped.offset = mx.array([cache.offset for cache in caches])
    return grouped
