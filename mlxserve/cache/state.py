"""One sequence's live context: mlx-lm's cache objects, each behind its adapter."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import CacheList

from mlxserve.cache.adapters import AttentionAdapter, OpaqueAdapter, WindowAdapter, adapter_for, flatten
from mlxserve.cache.arrays import eval_sync
from mlxserve.cache.footprint import Footprint

_BYTES_GROWN_AT_ONCE = 8 * 2**20


class ModelState:
    def __init__(self, caches: list[Any], prefix: str = "") -> None:
        self.caches = caches
        """The cache objects as the model takes them. One may be a list of several layers."""
        self.adapters = [adapter_for(layer) for layer in _layers_in(caches)]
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

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """Undo every pass that is made inside."""
        saved = [
            {"offset": adapter.layer.offset}
            if isinstance(adapter, AttentionAdapter)
            else copy.deepcopy(vars(adapter.layer))
            for adapter in self.adapters
        ]
        try:
            yield
        finally:
            for adapter, attributes in zip(self.adapters, saved, strict=True):
                vars(adapter.layer).update(attributes)


def _layers_in(caches: Any) -> Iterator[Any]:
    for cache in caches:
        if isinstance(cache, CacheList):
            yield from _layers_in(cache.caches)
        elif cache is not None:
            yield cache


def _replaced(caches: Any, layers: Iterator[Any]) -> list[Any]:
    def replace(cache: Any) -> Any:
        if isinstance(cache, CacheList):
            return CacheList(*_replaced(cache.caches, layers))
        return None if cache is None else next(layers)

    return [replace(cache) for cache in caches]
