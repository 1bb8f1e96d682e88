"""The interface of every drafter. A wrong draft costs time, and never changes a reply."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx

from mlxserve.runner.drafters.state import DrafterState


class Weights(Protocol):
    @property
    def weight_bytes(self) -> int: ...

    @property
    def dtype(self) -> str: ...

    def load(self) -> Iterator[None]: ...


@dataclass(frozen=True)
class DraftRow:
    state: DrafterState
    tokens: list[int]
    """The tokens that `state` lacks. For a drafter with taps, only the one that the target has yet to see."""
    read_target: Callable[[int], Any]
    """Returns the keys and values in the target's attention layer of a given number."""


class Drafter(ABC):
    weights: Weights
    max_depth: int
    """The deepest draft that is worth trying."""
    taps: Sequence[Any] = ()
    """The target's layers whose outputs the drafter reads. Concatenated, they are a token's hidden state."""

    @abstractmethod
    def new_caches(self) -> list[Any]:
        """mlx-lm's cache objects. The entry for a token must not depend on later tokens."""

    @abstractmethod
    def remember(self, state: DrafterState, tokens: mx.array, hidden: mx.array) -> None:
        """Add tokens that the target has computed. With no taps, `hidden` is empty."""

    @abstractmethod
    def draft(self, rows: list[DraftRow], depth: int) -> mx.array:
        """Draft `depth` lazy tokens for each row. No drafted token stays in a drafter's state.

        They are the likeliest tokens even if the reply is sampled, so a high temperature lowers the gain.
        """
