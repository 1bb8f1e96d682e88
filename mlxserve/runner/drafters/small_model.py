"""Drafts from a small model with the same vocabulary: its greedy continuation of each sequence."""

import logging
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxserve.cache.prefix import common_length
from mlxserve.cache.state import ModelState
from mlxserve.errors import first_line
from mlxserve.runner.model import Model

log = logging.getLogger(__name__)

_MAX_TOKENS_WITH_LOGITS = 16


@dataclass
class _Context:
    state: ModelState
    tokens: list[int]
    """Those in `state`, which are never drafted ones."""


class SmallModelDrafter:
    def __init__(self, model: Model, vocabulary_size: int, max_chunk: int) -> None:
        self.model = model
        self._vocabulary_size = vocabulary_size
        self._max_chunk = max_chunk
        self._contexts: dict[str, _Context] = {}
        self._failed: set[str] = set()
        self._last_freed: _Context | None = None  # its conversation's next turn can go on from it

    @property
    def retained_bytes(self) -> int:
        return self.model.footprint.of(len(self._last_freed.tokens)) if self._last_freed else 0

    def drop_retained(self) -> None:
        self._last_freed = None

    def draft(self, sequence_id: str, tokens: list[int], depth: int, catch_up: int) -> mx.array | None:
        """The draft is lazy. There is none while the model is catching up, `catch_up` tokens at a time."""
        if sequence_id in self._failed:
            return None
        try:
            if sequence_id not in self._contexts:
                self._contexts[sequence_id] = self._context_for(tokens)
            return self._draft(self._contexts[sequence_id], tokens, depth, min(catch_up, self._max_chunk))
        except Exception as error:
            log.warning("Drafting failed, and the reply goes on without it: %s", first_line(error))
            self._failed.add(sequence_id)
            self._contexts.pop(sequence_id, None)
            return None

    def free(self, sequence_id: str) -> None:
        self._failed.discard(sequence_id)
        self._last_freed = self._contexts.pop(sequence_id, self._last_freed)

    def _draft(self, context: _Context, tokens: list[int], depth: int, catch_up: int) -> mx.array | None:
        unseen = tokens[len(context.tokens) :]
        if len(unseen) > _MAX_TOKENS_WITH_LOGITS:
            # One chunk a step, so that nobody waits for long.
            chunk = unseen[: min(catch_up, len(unseen) - 1)]
            self.model.prefill(mx.array([chunk]), context.state)
            context.tokens += chunk
            unseen = unseen[len(chunk) :]
        if not 0 < len(unseen) <= _MAX_TOKENS_WITH_LOGITS:
            return None
        drafted = [self._next_token(context.state, mx.array([unseen]))]
        context.tokens += unseen
        with context.state.tentatively():
            for _ in range(depth - 1):
                drafted.append(self._next_token(context.state, drafted[-1]))
        mx.async_eval(context.state.arrays())
        return mx.concatenate(drafted).flatten()

    def _next_token(self, state: ModelState, inputs: mx.array) -> mx.array:
        logits = self.model.forward(inputs, state.caches)
        token = mx.argmax(logits[:, -1:, : self._vocabulary_size], axis=-1)
        mx.async_eval(token)
        return token

    def _context_for(self, tokens: list[int]) -> _Context:
        context, self._last_freed = self._last_freed, None
        if context:
            shared = common_length(np.array(context.tokens), np.array(tokens[:-1]))
            if context.state.trim(len(context.tokens) - shared):
                return _Context(context.state, tokens[:shared])
        return _Context(self.model.new_state(), [])
