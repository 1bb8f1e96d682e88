"""Drafts from a small model with the same vocabulary: its greedy continuation of each sequence."""

from typing import Any

import mlx.core as mx

from mlxserve.cache.adapters import AttentionAdapter
from mlxserve.runner.drafters.attention import CacheTail
from mlxserve.runner.drafters.base import Drafter, DraftRow
from mlxserve.runner.drafters.state import DrafterState
from mlxserve.runner.model import Model

_MAX_TOKENS_WITH_LOGITS = 16


class SmallModelDrafter(Drafter):
    max_depth = 8

    def __init__(self, model: Model, vocabulary_size: int) -> None:
        self.weights = self.model = model
        self._vocabulary_size = vocabulary_size

    def new_caches(self) -> list[Any]:
        return self.model.new_state().caches

    def remember(self, state: DrafterState, tokens: mx.array, _hidden: mx.array) -> None:
        self._forward(state, tokens)

    def draft(self, rows: list[DraftRow], depth: int) -> mx.array:
        """Drafts one row at a time, since not every architecture can attend to several caches in a pass."""
        return mx.concatenate([self._continuation(row.state, row.tokens, depth) for row in rows])

    def _continuation(self, state: DrafterState, unseen: list[int], depth: int) -> mx.array:
        state.length += len(unseen)
        if len(unseen) > _MAX_TOKENS_WITH_LOGITS:
            self._forward(state, mx.array([unseen[:-1]]))
            unseen = unseen[-1:]
        drafted = [self._next_token(state, mx.array([unseen]))]
        with state.tentatively():
            for _ in range(depth - 1):
                drafted.append(self._next_token(state, drafted[-1]))
        return mx.concatenate(drafted, axis=1)

    def _next_token(self, state: DrafterState, tokens: mx.array) -> mx.array:
        token = mx.argmax(self._forward(state, tokens)[:, -1:, : self._vocabulary_size], axis=-1)
        mx.async_eval(token)
        return token

    def _forward(self, state: DrafterState, tokens: mx.array) -> mx.array:
        if not state.start:
            return self.model.forward(tokens, state.caches)
        layers = [
            CacheTail(each.layer, state.start) if isinstance(each, AttentionAdapter) else each.layer
            for each in state.adapters
        ]
        return self.model.forward(tokens, state.caches_with(layers))
