"""The attention layers of a batch, in groups of rows that each attend to a cache of their own.

Nearly every architecture hands what `update_and_fetch` returns straight to its attention function, with the
mask from `make_mask`. `GroupedCache` returns one of each for every group, and `attend_by_group` takes them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxserve.cache.adapters import KeyValueAdapter
from mlxserve.runner.batch.padded import Layout, PaddedCache

Windows = tuple[int | None, ...]
"""The window size of each kind of attention layer. None means full attention."""


class Group:
    """Rows that lie next to each other in the batch. One row keeps its own cache; several share a buffer."""

    def __init__(self, rows: slice, lengths: list[int], width: int, other_windows: Windows = ()) -> None:
        self.rows = rows
        self.width = width
        """The most tokens that any of its rows has in the current pass."""
        self._first_lengths = lengths
        self._own: list[KeyValueAdapter] = []
        self._layouts: dict[int | None, Layout] = {}
        if len(lengths) > 1:
            self._layouts |= {window: Layout(lengths, window, width) for window in other_windows}
        self._padded: list[PaddedCache] = []

    def add_layer(self, adapters: list[KeyValueAdapter]) -> Any:
        """Takes a layer of each row in the batch, and returns this group's cache for it."""
        first, *others = adapters[self.rows]
        if not others:
            self._own.append(first)
            return first.layer
        if first.window not in self._layouts:
            self._layouts[first.window] = Layout(self._first_lengths, first.window, self.width)
        self._padded.append(PaddedCache([first, *others], self._layouts[first.window]))
        return self._padded[-1]

    def has_room(self, width: int) -> bool:
        return all(layout.has_room(width) for layout in self._layouts.values())

    def begin_pass(self, widths: list[int]) -> None:
        self.width = max(widths[self.rows])
        for layout in self._layouts.values():
            layout.begin_pass(widths[self.rows])
        for cache in self._padded:
            cache.begin_pass()

    def rollback(self, counts: list[int]) -> None:
        for layout in self._layouts.values():
            layout.rollback(counts[self.rows])
        if count := counts[self.rows.start]:
            for adapter in self._own:
                adapter.rollback(count)

    def read(self, row: int, layer: int) -> Any:
        return self._own[layer].read() if self._own else self._padded[layer].read(row - self.rows.start)

    def release(self) -> None:
        for cache in self._padded:
            cache.release()

    def slice_of(self, array: mx.array) -> mx.array:
        """This group's part of the queries, keys or values of a pass."""
        return array[self.rows, :, : self.width]


@dataclass(frozen=True)
class GroupedKeys:
    """Passed where a model expects keys. It is not an array, so a model that computes on it raises."""

    groups: list[Group]
    caches: list[Any]
    entries: list[Any]


class GroupedCache:
    """One layer's caches, for a batch of several groups."""

    def __init__(self, groups: list[Group], caches: list[Any]) -> None:
        self._groups, self._caches = groups, caches
        self.offset = mx.array(0)
        """Each row's position. The batch sets it before a pass."""

    @property
    def state(self) -> list[Any]:
        return [cache.state for cache in self._caches]

    def make_mask(self, _width: int, **options: Any) -> list[Any]:
        pairs = zip(self._groups, self._caches, strict=True)
        return [cache.make_mask(group.width, **options) for group, cache in pairs]

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[GroupedKeys, None]:
        entries = [
            cache.update_and_fetch(group.slice_of(keys), group.slice_of(values))
            for group, cache in zip(self._groups, self._caches, strict=True)
        ]
        return GroupedKeys(self._groups, self._caches, entries), None


def attend_by_group(
    attend: Callable[..., mx.array], queries: mx.array, keys: GroupedKeys, masks: list[Any], **options: Any
) -> mx.array:
    outputs = []
    for group, cache, entries, mask in zip(keys.groups, keys.caches, keys.entries, masks, strict=True):
        output = attend(group.slice_of(queries), *entries, cache=cache, mask=mask, **options)
        if padding := queries.shape[2] - group.width:
            output = mx.pad(output, [(0, 0), (0, 0), (0, padding), (0, 0)])
        outputs.append(output)
    return mx.concatenate(outputs)
