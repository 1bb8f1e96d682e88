"""One attention buffer for several sequences.

Each row is filled from the left to its own length, and a mask hides the rest. So rows may take different
numbers of tokens in a pass, and taking tokens back only lowers a number.
"""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from mlxserve.cache.adapters import TOKEN_AXIS, KeyValueAdapter, empty_entries
from mlxserve.cache.grouping import SPARE_SLOTS


class Layout:
    """Where each row stands in the buffer. Layers with the same window share one."""

    def __init__(self, lengths: list[int], window: int | None, width: int) -> None:
        self.window = window
        self.lengths = lengths
        self._dropped = [max(0, length - window) if window else 0 for length in lengths]
        self.capacity = max(self.filled) + width + SPARE_SLOTS

    @property
    def filled(self) -> list[int]:
        return [length - dropped for length, dropped in zip(self.lengths, self._dropped, strict=True)]

    def has_room(self, width: int) -> bool:
        return max(self.filled) + width <= self.capacity

    def begin_pass(self, widths: list[int]) -> None:
        """A narrow row's padding is written too, past its length, where the next pass overwrites it."""
        width, filled = max(widths), self.filled
        self.slots = mx.array([[[[slot] for slot in range(first, first + width)]] for first in filled])
        self.end = max(filled) + width
        self.offset = mx.array(self.lengths)
        self.next_offset = self.offset + width
        self.lengths = [length + added for length, added in zip(self.lengths, widths, strict=True)]

    def rollback(self, counts: list[int]) -> None:
        self.lengths = [length - count for length, count in zip(self.lengths, counts, strict=True)]


class PaddedCache:
    """One layer's buffer. It takes over the rows' own caches until `release`, and looks like mlx-lm's."""

    def __init__(self, adapters: list[KeyValueAdapter], layout: Layout) -> None:
        self._adapters = adapters
        self._layout = layout
        if hasattr(own := adapters[0].layer, "bits"):  # mlx-lm's attention detects quantising by this
            self.bits, self.group_size = own.bits, own.group_size
        self.state: Any = None
        for row, adapter in enumerate(adapters):
            if adapter.layer.offset:
                self._copy_in(row, adapter.read())
            adapter.clear()

    def begin_pass(self) -> None:
        self.offset = self._layout.offset

    def make_mask(self, _width: int, window_size: int | None = None, **_: Any) -> mx.array:
        slots, window = self._layout.slots, window_size or self._layout.window
        keys = mx.arange(self._layout.end)
        return (keys <= slots) & (keys > slots - window) if window else keys <= slots

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Any:
        entries: Any = keys, values
        if hasattr(self, "bits"):
            entries = tuple(mx.quantize(part, self.group_size, self.bits) for part in entries)
        slots, end = self._layout.slots, self._layout.end
        self.state = tree_map(
            lambda buffer, new: mx.put_along_axis(buffer, slots, new, axis=TOKEN_AXIS),
            self.state or self._allocate(entries),
            entries,
        )
        self.offset = self._layout.next_offset
        return tree_map(lambda buffer: buffer[:, :, :end], self.state)

    def read(self, row: int) -> Any:
        """A row's keys and values, as its own cache would give them."""
        filled = self._layout.filled[row]
        kept = slice(max(0, filled - (self._layout.window or filled)), filled)
        return tree_map(lambda buffer: buffer[row : row + 1, :, kept], self.state)

    def release(self) -> None:
        for row, length in enumerate(self._layout.lengths):
            if self.state and length:
                self._adapters[row].write(self.read(row), length)

    def _allocate(self, like: Any) -> Any:
        return tree_map(lambda part: empty_entries(part, self._layout.capacity, len(self._adapters)), like)

    def _copy_in(self, row: int, entries: Any) -> None:
        def copy(buffer: mx.array, part: mx.array) -> mx.array:
            buffer[row : row + 1, :, : part.shape[TOKEN_AXIS]] = part
            return buffer

        self.state = tree_map(copy, self.state or self._allocate(entries), entries)
