"""The rows of a forward pass. A batch lasts for as long as the same sequences step together."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlxserve.cache.adapters import KeyValueAdapter, RecurrentAdapter, arrays_within, flatten
from mlxserve.cache.state import ModelState
from mlxserve.runner.batch.attention import Group, GroupedCache, Windows
from mlxserve.runner.batch.recurrent import Recurrence, StackedState
from mlxserve.runner.patches.layers import recording

Forward = Callable[[mx.array, list[Any]], mx.array]
"""From tokens and caches to logits."""


class Batch:
    def __init__(
        self,
        states: list[ModelState],
        lengths: list[int],
        group_sizes: list[int],
        width: int,
        other_windows: Windows = (),
    ) -> None:
        """The batch holds the caches of `states` until `release`. `width` is the width of its first pass."""
        self._lengths = lengths
        bounds = itertools.pairwise([0, *itertools.accumulate(group_sizes)])
        self._groups = [
            Group(slice(start, end), lengths[start:end], width, other_windows) for start, end in bounds
        ]
        self._grouped: list[GroupedCache] = []
        self._stacked: list[StackedState] = []
        self._opaque: list[Any] = []
        by_layer = zip(*(state.adapters for state in states), strict=True)
        self._layers = [self._join(list(adapters)) for adapters in by_layer]
        self._parts: list[Group | StackedState] = [*self._groups, *self._stacked]
        self._caches = states[0].caches_with(self._layers)
        self._is_cut_at_will = not states[0].needs_snapshots
        self._widths = [0] * len(states)
        """Each row's tokens in the last pass, until that is rolled back."""
        self._recurrences: list[Recurrence] = []

    def has_room(self, width: int) -> bool:
        return all(group.has_room(width) for group in self._groups)

    def forward(
        self, model: Forward, inputs: mx.array, widths: list[int], *, record: bool = False
    ) -> mx.array:
        """Each row of `inputs` is padded on the right. `record` lets `rollback` keep part of this pass."""
        for part in self._parts:
            part.begin_pass(widths)
        if self._grouped:
            offset = mx.array(self._lengths)
            for cache in self._grouped:
                cache.offset = offset
        self._recurrences = []
        with recording(self._recurrences) if record else contextlib.nullcontext():
            logits = model(inputs, self._caches)
        for state in self._stacked:
            state.end_pass()
        self._widths = widths
        self._lengths = [length + width for length, width in zip(self._lengths, widths, strict=True)]
        return logits

    def rollback(self, counts: list[int]) -> None:
        """Take back the end of each row's last pass.

        Only full attention can go further back, or go back twice. If the pass was not recorded, a recurrent
        layer can only keep all of a row's tokens or none. What cannot be exact raises.
        """
        kept = [width - count for width, count in zip(self._widths, counts, strict=True)]
        if min(kept) < 0 and not self._is_cut_at_will:
            raise ValueError("only the last pass can be rolled back, and only once")
        self._widths = [0] * len(counts)
        self._lengths = [length - count for length, count in zip(self._lengths, counts, strict=True)]
        for group in self._groups:
            group.rollback(counts)
        if self._recurrences:
            for state, recurrence in zip(self._stacked, self._recurrences, strict=True):
                state.replay(recurrence, kept)
        elif self._stacked:
            if any(count and left for count, left in zip(counts, kept, strict=True)):
                raise ValueError("this recurrence cannot be replayed")
            for state in self._stacked:
                state.undo_pass([count > 0 for count in counts])

    def read(self, row: int, layer: int) -> Any:
        """A row's keys and values. `layer` counts only attention layers."""
        return next(group for group in self._groups if row < group.rows.stop).read(row, layer)

    def arrays(self) -> list[mx.array]:
        known = flatten([layer.state for layer in self._layers if layer not in self._opaque])
        return [*known.values(), *arrays_within(self._opaque)]

    def release(self) -> None:
        """Hand each state its own caches again."""
        for part in self._parts:
            part.release()

    def _join(self, adapters: list[Any]) -> Any:
        """One layer's cache for all the rows."""
        if isinstance(adapters[0], RecurrentAdapter):
            self._stacked.append(StackedState(adapters))
            return self._stacked[-1].cache
        if not isinstance(adapters[0], KeyValueAdapter):
            [alone] = adapters  # a class that we do not know cannot be shared
            self._opaque.append(alone.layer)
            return alone.layer
        caches = [group.add_layer(adapters) for group in self._groups]
        if len(caches) == 1:  # a single cache works with every architecture, and needs no hook
            return caches[0]
        self._grouped.append(GroupedCache(self._groups, caches))
        return self._grouped[-1]
