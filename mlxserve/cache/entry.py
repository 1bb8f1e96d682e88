"""A stored context, as both tiers keep it: taken from a live state, and used to fill a new one."""

import copy
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from mlxserve.cache.adapters import (
    Arrays,
    AttentionAdapter,
    KeyValueAdapter,
    OpaqueAdapter,
    RecurrentAdapter,
    WindowAdapter,
    arrays_within,
    flatten,
    joined,
)
from mlxserve.cache.arrays import eval_sync
from mlxserve.cache.state import ModelState


def size_of(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


def compact(arrays: Arrays) -> Arrays:
    """Copy slices into arrays of their own, since a slice keeps its whole buffer in memory."""
    copies = {key: mx.contiguous(array) for key, array in arrays.items()}
    eval_sync(copies)
    return copies


@dataclass(frozen=True)
class Span:
    """The full-attention layers' entries for the tokens from `start` to `end`."""

    start: int
    end: int
    arrays: Arrays

    def cut(self, start: int, end: int) -> "Span":
        start, end = max(start, self.start), min(end, self.end)
        if (start, end) == (self.start, self.end):
            return self
        within = slice(start - self.start, end - self.start)
        return Span(start, end, {key: array[:, :, within] for key, array in self.arrays.items()})


@dataclass(frozen=True)
class Snapshot:
    """The layers that cannot be cut at any token, as they stood at one position."""

    arrays: Arrays
    opaque: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, state: ModelState) -> "Snapshot":
        parts: dict[str, Any] = {}
        opaque = {}
        for name, adapter in state.layers.items():
            if isinstance(adapter, RecurrentAdapter | WindowAdapter):
                parts[name] = adapter.read()
            elif isinstance(adapter, OpaqueAdapter):
                mx.eval(adapter.arrays())
                opaque[name] = adapter.copy_attributes()
        return cls(compact(flatten(parts)), opaque)

    @property
    def size(self) -> int:
        return size_of(self.arrays) + sum(array.nbytes for array in arrays_within(self.opaque))


@dataclass(frozen=True)
class CacheEntry:
    tokens: np.ndarray
    spans: list[Span]
    snapshots: dict[int, Snapshot]

    @classmethod
    def of(cls, state: ModelState, tokens: list[int], snapshots: dict[int, Snapshot]) -> "CacheEntry":
        """The entry shares the live buffers, so the state's next pass would have to copy them."""
        attention = {
            name: adapter.read()
            for name, adapter in state.layers.items()
            if isinstance(adapter, AttentionAdapter)
        }
        arrays = {key: array[:, :, : len(tokens)] for key, array in flatten(attention).items()}
        return cls(np.array(tokens, np.int32), [Span(0, len(tokens), arrays)], snapshots)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def attention_size(self) -> int:
        return sum(size_of(span.arrays) for span in self.spans)

    def prefix(self, length: int) -> "CacheEntry":
        spans = [span.cut(0, length) for span in self.spans if span.start < length]
        snapshots = {at: snapshot for at, snapshot in self.snapshots.items() if at <= length}
        return CacheEntry(self.tokens[:length], spans, snapshots)

    def span(self, start: int, end: int, num_empty: int = 0) -> Span:
        """The entries from `start` to `end` as one span, with room for `num_empty` more tokens after them."""
        cuts = [span.cut(start, end) for span in self.spans if span.start < end and span.end > start]
        return Span(
            start, end, {key: joined([cut.arrays[key] for cut in cuts], num_empty) for key in cuts[0].arrays}
        )

    def buffers(self, capacity: int) -> Arrays:
        """A copy of its attention entries, so that nothing stored ever changes, with room for more."""
        arrays = self.span(0, len(self), capacity - len(self)).arrays if self.spans else {}
        eval_sync(arrays)
        return arrays


def fill_state(state: ModelState, length: int, buffers: Arrays, snapshot: Snapshot | None) -> None:
    """Put a stored context into a new state. A drafter's layers may be missing, and then stay empty."""
    snapshot = snapshot or Snapshot({})
    by_layer: dict[str, Arrays] = {}
    for key, array in (buffers | snapshot.arrays).items():
        name, _, place = key.partition(".")
        by_layer.setdefault(name, {})[place] = copy.copy(array)
    for name, adapter in state.layers.items():
        if isinstance(adapter, OpaqueAdapter) and name in snapshot.opaque:
            adapter.set_attributes(snapshot.opaque[name])
        elif isinstance(adapter, KeyValueAdapter | RecurrentAdapter) and name in by_layer:
            adapter.restore(by_layer[name], length)
