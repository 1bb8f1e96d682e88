"""From logits to tokens. Everything here is lazy: nothing waits for the GPU."""

import math
from functools import lru_cache

import mlx.core as mx
import numpy as np
from mlx_lm.sample_utils import make_frequency_penalty, make_presence_penalty, make_repetition_penalty

from mlxserve.core.limits import PENALTY_WINDOW, REPETITION_WINDOW
from mlxserve.core.request import Sampling
from mlxserve.thinking.processor import TokenMask

_LOWEST_TEMPERATURE = 1e-4
_LOWEST_TOP_P = 1e-6
_BLOCK = 64


class Sampler:
    """Each position draws with a key of its own, so neither a draft nor another request changes the draw."""

    def __init__(self, sampling: Sampling, prompt_length: int) -> None:
        self._sampling = sampling
        self._prompt_length = prompt_length
        self._temperature = sampling.temperature or 0.0
        self._bias: mx.array | None = None
        self._reply_penalties = [
            make(penalty, PENALTY_WINDOW)
            for make, penalty in (
                (make_presence_penalty, sampling.presence_penalty),
                (make_frequency_penalty, sampling.frequency_penalty),
            )
            if penalty
        ]
        repetition = sampling.repetition_penalty
        self._repetition = (
            None if repetition in (None, 0, 1) else make_repetition_penalty(repetition, REPETITION_WINDOW)
        )

    def sample(
        self, logits: mx.array, history: list[int], draft: mx.array | None, allowed: mx.array | None
    ) -> mx.array:
        """A token for each row of `logits`: the one after `history`, then one after each token of `draft`."""
        if self._sampling.logit_bias:
            logits = logits + self._logit_bias(logits.shape[-1])
        if self._repetition or self._reply_penalties:
            logits = self._penalise(logits, history, draft)
        if allowed is not None:
            logits = mx.where(allowed, logits, -mx.inf)
        if self._temperature < _LOWEST_TEMPERATURE:
            return mx.argmax(logits, axis=-1)
        candidates, scores = filter_logits(logits.astype(mx.float32), self._sampling)
        scores = scores / self._temperature
        first_position = len(history) - self._prompt_length
        choices = mx.concatenate(
            [
                mx.random.categorical(scores[row : row + 1], key=self._key(first_position + row))
                for row in range(len(scores))
            ]
        )
        return choices if candidates is None else mx.take_along_axis(candidates, choices[:, None], -1)[:, 0]

    def _key(self, position: int) -> mx.array:
        # The multiplier spreads the seeds apart, so that near seeds share no keys at shifted positions.
        return mx.random.key(((self._sampling.seed or 0) * 0x9E3779B97F4A7C15 + position) % 2**64)

    def _logit_bias(self, size: int) -> mx.array:
        if self._bias is None:
            given = self._sampling.logit_bias or {}
            bias = np.zeros(size, np.float32)
            bias[list(given)] = list(given.values())
            self._bias = mx.array(bias)
        return self._bias

    def _penalise(self, logits: mx.array, history: list[int], draft: mx.array | None) -> mx.array:
        window = PENALTY_WINDOW if self._reply_penalties else REPETITION_WINDOW
        recent = mx.array(history[-window:], mx.uint32)
        rows = []
        for row in range(len(logits)):
            seen = recent if draft is None else mx.concatenate([recent, draft[:row]])
            # Indexing gives a new array, and mlx-lm's penalties write into the one that they are given.
            penalised = logits.astype(mx.float32)[row : row + 1]
            if self._repetition:
                penalised = self._repetition(seen, penalised)
            if reply_length := min(len(history) + row - self._prompt_length, len(seen)):
                for penalise in self._reply_penalties:
                    penalised = penalise(seen[-reply_length:], penalised)
            rows.append(penalised)
        return mx.concatenate(rows)


def filter_logits(logits: mx.array, sampling: Sampling) -> tuple[mx.array | None, mx.array]:
    """The tokens that may be drawn, or None for all, and their logits: -inf where a filter rules one out.

    These are the tokens that mlx-lm's top-p, min-p and top-k leave, but only the top k are ever sorted.
    """
    candidates, scores = None, logits
    if sampling.top_k and 0 < sampling.top_k < logits.shape[-1]:
        candidates, scores = top_k(logits, sampling.top_k)
        # In the vocabulary's order, a key draws the same token as it would from the whole vocabulary.
        order = mx.argsort(candidates, axis=-1)
        candidates, scores = (mx.take_along_axis(part, order, axis=-1) for part in (candidates, scores))
    likeliest = scores.max(axis=-1, keepdims=True)
    if sampling.top_p is not None and sampling.top_p < 1:
        total = mx.exp(logits - likeliest).sum(axis=-1, keepdims=True)
        ascending = mx.sort(scores, axis=-1)
        mass_above = mx.cumsum(mx.exp(ascending - likeliest), axis=-1, reverse=True, inclusive=False)
        num_dropped = (mass_above >= max(sampling.top_p, _LOWEST_TOP_P) * total).sum(axis=-1, keepdims=True)
        scores = mx.where(scores < mx.take_along_axis(ascending, num_dropped, axis=-1), -mx.inf, scores)
    if sampling.min_p:
        scores = mx.where(scores < likeliest + math.log(sampling.min_p), -mx.inf, scores)
    return candidates, scores


def top_k(logits: mx.array, count: int) -> tuple[mx.array, mx.array]:
    """The `count` likeliest tokens of each row and their logits, in no order.

    Metal partitions an array by sorting all of it. The best tokens lie in the blocks with the best maxima,
    so only those blocks are partitioned.
    """
    rows, size = logits.shape
    if 4 * count * _BLOCK > size:
        return _largest(logits, count)
    if padding := -size % _BLOCK:
        logits = mx.pad(logits, [(0, 0), (0, padding)], constant_values=-mx.inf)
    blocks, _ = _largest(logits.reshape(rows, -1, _BLOCK).max(axis=-1), count)
    tokens = (blocks[..., None] * _BLOCK + mx.arange(_BLOCK, dtype=mx.uint32)).reshape(rows, -1)
    best, values = _largest(mx.take_along_axis(logits, tokens, axis=-1), count)
    return mx.take_along_axis(tokens, best, axis=-1), values


def _largest(values: mx.array, count: int) -> tuple[mx.array, mx.array]:
    places = mx.argpartition(-values, count - 1, axis=-1)[:, :count]
    return places, mx.take_along_axis(values, places, axis=-1)


def score(logits: mx.array, chosen: mx.array, alternatives: int) -> tuple[mx.array, mx.array]:
    """For each row, the chosen token and then the likeliest ones, with the model's own log-probabilities."""
    logits, tokens = logits.astype(mx.float32), chosen[:, None]
    if alternatives:
        likeliest, values = top_k(logits, alternatives)
        order = mx.argsort(-values, axis=-1)
        tokens = mx.concatenate([tokens, mx.take_along_axis(likeliest, order, axis=-1)], axis=-1)
    return tokens, mx.take_along_axis(logits, tokens, axis=-1) - mx.logsumexp(logits, axis=-1, keepdims=True)


@lru_cache(maxsize=16)
def allowed_by(mask: TokenMask, size: int) -> np.ndarray:
    allowed = np.full(size, not mask.allow)
    allowed[[token for token in mask.tokens if token < size]] = mask.allow
    return allowed
