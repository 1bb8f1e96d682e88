"""One sequence's live context: mlx-lm's cache objects, each behind its adapter."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from mlxserve.cache.adapters import (
    AttentionAdapter,
    OpaqueAdapter,
    RecurrentAdapter,
    WindowAdapter,
    adapter_for,
    flatten,
)
from mlxserve.cache.arrays import eval_sync
from mlxserve.cache.footprint import Footprint

_BYTES_GROWN_AT_ONCE = 8 * 2**20

Mark = list[dict[str, Any]]
"""The attributes of each layer."""


class ModelState:
    def __init__(self, caches: list[Any], prefix: str = "") -> None:
        self.caches = caches
        """The cache objects as the model takes them. One may be a list of several layers."""
        self.adapters = [adapter_for(layer) for layer in layers_in(caches)]
        self.layers = {f"{prefix}{number}": adapter for number, adapter in enumerate(self.adapters)}
        """The layers that the prompt cache keeps, a drafter's included, by their stored names."""
        self._attention = [adapter for adapter in self.adapters if isinstance(adapter, AttentionAdapter)]

    @property
    def needs_snapshots(self) -> bool:
        return not all(isinstance(adapter, AttentionAdapter) for adapter in self.adapters)

    @property
    def is_opaque(self) -> bool:
        return any(isinstance(adapter, OpaqueAdapter) for adapter in self.adapters)

    def carry(self, drafter: "ModelState") -> None:
        """Count, store and restore a drafter's layers along with its own."""
        self.layers |= drafter.layers

    def arrays(self) -> list[mx.array]:
        return [array for adapter in self.layers.values() for array in adapter.arrays()]

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.arrays())

    def footprint(self) -> Footprint:
        return Footprint(tuple(adapter.footprint() for adapter in self.adapters))

    def snapshot_footprint(self) -> Footprint:
        return Footprint(tuple(each.footprint() for each in self.adapters if each not in self._attention))

    def caches_with(self, layers: list[Any]) -> list[Any]:
        """The same structure as `caches`, with `layers` in place of its own."""
        return _replaced(self.caches, iter(layers))

    def reserve(self, example: "ModelState", tokens: int) -> None:
        """Make room for `tokens` in a new state. `example` has seen a pass, and so knows the shapes.

        Left to itself a layer grows a little at a time, and copies all that it holds each time.
        """
        for adapter, like in zip(self.adapters, example.adapters, strict=True):
            if isinstance(adapter, AttentionAdapter):
                adapter.blank(like, 0, tokens)

    def grow(self, needed: int, tokens: int) -> None:
        """Move to buffers for `tokens`, unless `needed` fit. Only a layer or a few exist twice at a time."""
        if not self._attention or (self._attention[0].capacity or needed) >= needed:
            return
        grown: list[mx.array] = []
        for adapter in self._attention:
            grown += flatten(adapter.grow(tokens)).values()
            if sum(array.nbytes for array in grown) >= _BYTES_GROWN_AT_ONCE:
                eval_sync(grown)
                grown = []

    def shrink_windows(self) -> None:
        for adapter in self.adapters:
            if isinstance(adapter, WindowAdapter):
                adapter.shrink()

    def trim(self, count: int) -> None:
        """Forget the last `count` tokens, which only full attention can do exactly."""
        if self.needs_snapshots:
            raise ValueError("this state cannot be cut back")
        for adapter in self._attention:
            adapter.rollback(count)

    def mark(self) -> Mark:
        """Where each layer stands. Full attention needs only its length, and the others are copied."""
        return [
            {"offset": adapter.layer.offset}
            if isinstance(adapter, AttentionAdapter)
            else copy.deepcopy(vars(adapter.layer))
            for adapter in self.adapters
        ]

    def rewind(self, mark: Mark) -> None:
        """Undo every pass since the mark."""
        for adapter, attributes in zip(self.adapters, mark, strict=True):
            vars(adapter.layer).update(attributes)

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        mark = self.mark()
        try:
            yield
        finally:
            self.rewind(mark)

    def compact(self) -> None:
        """Copy what a batch has handed back, since a slice keeps all the batch's rows in memory."""
        for adapter in self.adapters:
            if isinstance(adapter, RecurrentAdapter):
                adapter.layer.cache = [
                    None if part is None else mx.contiguous(part) for part in adapter.read()
                ]
            elif isinstance(adapter, WindowAdapter):
                adapter.write(tree_map(mx.contiguous, adapter.read()), adapter.layer.offset)
        mx.async_eval([each.arrays() for each in self.adapters if each not in self._attention])


def layers_in(caches: Any) -> Iterator[Any]:
    for cache in caches:
        if _is_a_list(cache):
            yield from layers_in(cache.caches)
        elif cache is not None:
            yield cache


def _replaced(caches: Any, layers: Iterator[Any]) -> list[Any]:
    def replace(cache: Any) -> Any:
        if _is_a_list(cache):
            return type(cache)(*_replaced(cache.caches, layers))
        return None if cache is None else next(layers)

    return [replace(cache) for cache in caches]


def _is_a_list(cache: Any) -> bool:
    """mlx-lm and mlx-vlm each have a class of this name."""
    return type(cache).__name__ == "CacheList"
