"""A context at rest: what both tiers store, cut out of a live state or poured into a new one."""

import copy
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from mlxserve.cache.adapters import (
    TOKEN_AXIS,
    Arrays,
    AttentionAdapter,
    KeyValueAdapter,
    OpaqueAdapter,
    RecurrentAdapter,
    WindowAdapter,
    empty_entries,
    flatten,
)
from mlxserve.cache.arrays import eval_sync
from mlxserve.cache.state import ModelState


def size_of(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


def compact(arrays: Arrays) -> Arrays:
    """A slice pins the whole buffer that it came from, and `contiguous` copies it out."""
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
    opaque: dict[int, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, state: ModelState) -> "Snapshot":
        parts: dict[str, Any] = {}
        opaque = {}
        for index, adapter in enumerate(state.adapters):
            if isinstance(adapter, RecurrentAdapter | WindowAdapter):
                parts[str(index)] = adapter.read()
            elif isinstance(adapter, OpaqueAdapter):
                mx.eval(adapter.arrays())
                opaque[index] = adapter.copy_attributes()
        return cls(compact(flatten(parts)), opaque)

    @property
    def size(self) -> int:
        return size_of(self.arrays) + size_of(flatten(self.opaque))


@dataclass(frozen=True)
class CacheEntry:
    tokens: np.ndarray
    spans: list[Span]
    snapshots: dict[int, Snapshot]

    @classmethod
    def of(cls, state: ModelState, tokens: list[int], snapshots: dict[int, Snapshot]) -> "CacheEntry":
        """It shares the live buffers, so store it before the state moves on."""
        attention = {
            str(index): adapter.read()
            for index, adapter in enumerate(state.adapters)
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

    def span(self, start: int, end: int, spare: int = 0) -> Span:
        """`spare` adds empty room at the end, so that the next pass need not copy everything again."""
        cuts = [span.cut(start, end) for span in self.spans if span.start < end and span.end > start]
        joined = {}
        for key, first in cuts[0].arrays.items():
            room = [empty_entries(first, spare)] if spare else []
            joined[key] = mx.concatenate([*(cut.arrays[key] for cut in cuts), *room], axis=TOKEN_AXIS)
        return Span(start, end, joined)

    def restore(self, state: ModelState, spare: int) -> None:
        """Fill a new state. It gets arrays of its own, so nothing that is stored ever changes."""
        snapshot = self.snapshots.get(len(self)) or Snapshot({})
        by_layer: dict[int, Arrays] = {}
        for key, array in (self.span(0, len(self), spare).arrays | snapshot.arrays).items():
            number, _, place = key.partition(".")
            by_layer.setdefault(int(number), {})[place] = copy.copy(array)
        for index, adapter in enumerate(state.adapters):
            if isinstance(adapter, OpaqueAdapter):
                adapter.set_attributes(snapshot.opaque[index])
            elif isinstance(adapter, KeyValueAdapter | RecurrentAdapter) and index in by_layer:
                adapter.restore(by_layer[index], len(self))


NOTHING = CacheEntry(np.zeros(0, np.int32), [], {})
