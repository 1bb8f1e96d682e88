"""Guessing a row's next tokens, so that one pass can confirm several."""

import logging
import time
from collections.abc import Callable
from typing import Protocol, cast

import mlx.core as mx
import numpy as np

from mlxserve.cache.entry import common_length
from mlxserve.cache.state import ModelState
from mlxserve.core.request import MAX_COUNT
from mlxserve.errors import first_line
from mlxserve.runner.model import Model

log = logging.getLogger(__name__)

_KEY_LENGTH = 3
_LONGEST_LOOKUP = 32
_SHORTEST_MODEL_DRAFT, _LONGEST_MODEL_DRAFT = 2, 8
_LONGEST_PAUSE = 256


class Drafter(Protocol):
    def should_draft(self, tokens: list[int], caution: int) -> bool: ...
    def draft(self, tokens: list[int], last_accepted: int) -> list[int]: ...


class LookupDrafter:
    """Finds the last few tokens earlier in the conversation, and proposes what followed them."""

    def __init__(self) -> None:
        self._latest: dict[tuple[int, ...], int] = {}
        self._indexed = _KEY_LENGTH
        self._followed = (0, 0)  # where the last draft came from, and the length that it went on from

    def should_draft(self, tokens: list[int], caution: int) -> bool:
        return self._match(tokens)[1] >= _KEY_LENGTH + caution

    def draft(self, tokens: list[int], last_accepted: int) -> list[int]:
        source, length = self._match(tokens)
        self._followed = source, len(tokens)
        # The longer two texts have agreed, the longer they are likely to go on.
        return tokens[source : source + min(_LONGEST_LOOKUP, length + length // 2)]

    def _match(self, tokens: list[int]) -> tuple[int, int]:
        for end in range(self._indexed, len(tokens)):
            self._latest[tuple(tokens[end - _KEY_LENGTH : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        if (latest := self._latest.get(tuple(tokens[-_KEY_LENGTH:]))) is None:
            return 0, 0
        source, length = self._followed
        candidates = (latest, source + len(tokens) - length) if source else (latest,)
        return max(((at, _agreement(tokens, at)) for at in candidates), key=lambda match: match[1])


def _agreement(tokens: list[int], end: int) -> int:
    most = min(end, _LONGEST_LOOKUP)
    return next((back for back in range(most) if tokens[end - 1 - back] != tokens[-1 - back]), most)


class ModelDrafter:
    """A small model's greedy continuation. It outlives a row, so the next turn finds its context."""

    def __init__(
        self, network: Model, vocabulary_size: int, chunk: int, is_running: Callable[[list[int]], bool]
    ) -> None:
        self.network = network
        self._vocabulary_size = vocabulary_size
        self._chunk = chunk
        self._is_running = is_running
        self._state: ModelState | None = None
        self._owner: list[int] = []
        self._fed = 0

    def should_draft(self, tokens: list[int], caution: int) -> bool:
        """Rows that take turns would wipe each other's context, so it stays with the first."""
        return tokens is self._owner or not self._is_running(self._owner)

    def draft(self, tokens: list[int], last_accepted: int) -> list[int]:
        state, self._state = self._state_for(tokens), None  # a failure half way must not leave it behind
        if len(tokens) - self._fed > self._chunk:  # catch up a chunk a step, so that nobody waits for long
            self.network.prefill(state, tokens[self._fed : self._fed + self._chunk])
            self._state, self._fed = state, self._fed + self._chunk
            return []
        if len(tokens) - self._fed > 2 * _LONGEST_MODEL_DRAFT:
            self.network.prefill(state, tokens[self._fed : -1])
            self._fed = len(tokens) - 1
        drafted = [self._next(state, mx.array([tokens[self._fed :]]))]
        with state.tentatively():
            for _ in range(min(_LONGEST_MODEL_DRAFT, max(_SHORTEST_MODEL_DRAFT, last_accepted + 2)) - 1):
                drafted.append(self._next(state, drafted[-1]))
        mx.eval(drafted, state.arrays())
        self._state, self._fed = state, len(tokens)
        return cast(list[int], mx.concatenate(drafted).flatten().tolist())

    def _next(self, state: ModelState, inputs: mx.array) -> mx.array:
        token = mx.argmax(state.forward(self.network.model, inputs)[:, -1:, : self._vocabulary_size], axis=-1)
        mx.async_eval(token)
        return token

    def _state_for(self, tokens: list[int]) -> ModelState:
        state, shared = self._state, min(self._fed, len(tokens) - 1)
        if tokens is not self._owner:
            shared = common_length(np.array(self._owner[:shared]), np.array(tokens[:shared]))
        if state is None or not state.cut_back(self._fed - shared):
            state, shared = self.network.new_state(), 0
        self._owner, self._fed = tokens, shared
        return state


class Speculator:
    """One row's drafting. If it `measures`, it pauses for ever longer while drafts lose time."""

    def __init__(self, drafter: Drafter, tokens: list[int], *, measures: bool) -> None:
        self._drafter, self._tokens, self._measures = drafter, tokens, measures
        self._drafted = self._accepted = self._last_accepted = 0
        self._plain_seconds: list[float] = []
        self._last_step = (0.0, -1)
        self._draft_began = self._seconds_saved = 0.0
        self._losses = self._resume_at = 0

    def timings(self) -> dict[str, float]:
        return {"draft_n": self._drafted, "draft_n_accepted": self._accepted}

    def should_draft(self) -> bool:
        """Asked at each step, before its last token is known: a draft costs the overlap with the GPU."""
        if self._measures:
            now, length = time.perf_counter(), len(self._tokens)
            if length == self._last_step[1] + 1:
                self._plain_seconds = [*self._plain_seconds[-4:], now - self._last_step[0]]
            self._last_step = now, length
            if len(self._plain_seconds) < 2:
                return False
        is_paused = len(self._tokens) < self._resume_at
        return not is_paused and self._drafter.should_draft(self._tokens, caution=2 * self._losses)

    def draft(self, most: int) -> list[int]:
        self._draft_began = time.perf_counter()
        try:
            return self._drafter.draft(self._tokens, self._last_accepted)[:most] if most > 0 else []
        except Exception as error:
            log.warning("Drafting failed, and the reply goes on without it: %s", first_line(error))
            self._resume_at = MAX_COUNT
            return []

    def record(self, drafted: int, accepted: int) -> None:
        self._drafted += drafted
        self._accepted += accepted
        self._last_accepted = accepted
        self._last_step = (0.0, -2)
        if not self._measures:
            return
        plain = sorted(self._plain_seconds)[len(self._plain_seconds) // 2]
        saved = (accepted + 1) * plain - (time.perf_counter() - self._draft_began)
        # An old gain excuses only a few losses.
        self._seconds_saved = min(self._seconds_saved + saved, 4 * plain)
        if saved > 0:
            self._losses = max(0, self._losses - 1)
        elif self._seconds_saved < 0:
            self._losses, self._seconds_saved = min(self._losses + 1, 8), 0.0
            self._resume_at = len(self._tokens) + min(_LONGEST_PAUSE, 2**self._losses)
