"""The recurrent layers of a batch. Their states have one size, so they are stacked with no padding."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache

from mlxserve.cache.adapters import RecurrentAdapter

_ARGUMENTS_BY_TOKEN = ("q", "k", "v", "a", "b")


@dataclass(frozen=True)
class Recurrence:
    """What one gated delta layer was given in a pass: enough to find its state after any of the tokens."""

    convolution_inputs: list[mx.array]
    """Each is the convolution's earlier state, followed by the pass's tokens."""
    update: Callable[..., tuple[mx.array, mx.array]]
    arguments: dict[str, Any]

    def replay(self, kept: list[int]) -> list[mx.array]:
        """The layer's state after each row's first `kept` tokens. No weight matrix is read."""
        width, counts = self.arguments["q"].shape[1], mx.array(kept)[:, None]
        parts = []
        for inputs in self.convolution_inputs:
            window = counts + mx.arange(inputs.shape[1] - width)
            parts.append(mx.take_along_axis(inputs, window[..., None], axis=1))
        longest = max(*kept, 1)
        shortened = {name: self.arguments[name][:, :longest] for name in _ARGUMENTS_BY_TOKEN}
        _, state = self.update(**self.arguments | shortened | {"mask": mx.arange(longest) < counts})
        return [*parts, state]


class StackedState:
    """One layer's states. It takes over the rows' own until `release`."""

    def __init__(self, adapters: list[RecurrentAdapter]) -> None:
        self._adapters = adapters
        rows = [adapter.read() for adapter in adapters]
        self.cache = ArraysCache(len(rows[0]))
        self.cache.cache = [_stack(parts) for parts in zip(*rows, strict=True)]
        self._before_pass: list[mx.array | None] = []
        for adapter in adapters:
            adapter.layer.cache = [None] * len(rows[0])

    def begin_pass(self, widths: list[int]) -> None:
        self._before_pass = [copy.copy(part) for part in self.cache.cache]
        if min(widths) < max(widths):
            self.cache.prepare(lengths=widths)

    def end_pass(self) -> None:
        self.cache.finalize()

    def replay(self, recurrence: Recurrence, kept: list[int]) -> None:
        parts = recurrence.replay(kept)
        if [part.shape for part in parts] != [part.shape for part in self.cache.cache]:
            raise ValueError("the recurrence is not laid out as we expect")
        self.cache.cache = parts

    def undo_pass(self, rows: list[bool]) -> None:
        for index, (before, after) in enumerate(zip(self._before_pass, self.cache.cache, strict=True)):
            if after is not None:
                is_undone = mx.array(rows).reshape(-1, *[1] * (after.ndim - 1))
                self.cache[index] = mx.where(is_undone, 0 if before is None else before, after)

    def release(self) -> None:
        for row, adapter in enumerate(self._adapters):
            adapter.layer.cache = [None if part is None else part[row : row + 1] for part in self.cache.cache]


def _stack(parts: tuple[mx.array | None, ...]) -> mx.array | None:
    """A row that has seen no token has no state yet, which is the same as zeros."""
    example = next((part for part in parts if part is not None), None)
    if example is None:
        return None
    return mx.concatenate([mx.zeros_like(example) if part is None else part for part in parts])
