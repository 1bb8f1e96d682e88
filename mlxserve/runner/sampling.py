"""From logits to a token. Everything here is lazy: nothing waits for the GPU."""

import secrets
from collections.abc import Callable
from functools import lru_cache, partial

import mlx.core as mx
import numpy as np
from mlx_lm.sample_utils import (
    apply_min_p,
    apply_top_k,
    apply_top_p,
    make_frequency_penalty,
    make_presence_penalty,
    make_repetition_penalty,
)

from mlxserve.core.request import Sampling
from mlxserve.thinking.processor import TokenMask

REPETITION_WINDOW = 64
PENALTY_WINDOW = 1024
_LOWEST_TEMPERATURE = 1e-4


class Sampler:
    """Each position draws with a key of its own, so no other request can change the draw."""

    def __init__(self, sampling: Sampling, prompt_length: int) -> None:
        self._sampling = sampling
        self._prompt_length = prompt_length
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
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
        self.reads_history = bool(self._repetition or self._reply_penalties)
        self.is_argmax = self._temperature < _LOWEST_TEMPERATURE and not (
            self.reads_history or sampling.logit_bias
        )

    def sample(self, logits: mx.array, history: list[int], allowed: mx.array | None) -> mx.array:
        """`logits` has shape (1, vocabulary), and the result (1,)."""
        if not self.is_argmax:
            logits = self._adjust(logits.astype(mx.float32), history)
        if allowed is not None:
            logits = mx.where(allowed, logits, -mx.inf)
        if self._temperature < _LOWEST_TEMPERATURE:
            return mx.argmax(logits, axis=-1)
        logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        for narrow in self._filters(logits.shape[-1]):
            logprobs = narrow(logprobs)
        key = mx.random.key((self._seed * 0x9E3779B97F4A7C15 + len(history) - self._prompt_length) % 2**64)
        return mx.random.categorical(logprobs / self._temperature, key=key)

    def _adjust(self, logits: mx.array, history: list[int]) -> mx.array:
        if self._sampling.logit_bias:
            if self._bias is None:
                bias = np.zeros(logits.shape[-1], np.float32)
                bias[list(self._sampling.logit_bias)] = list(self._sampling.logit_bias.values())
                self._bias = mx.array(bias)
            logits = logits + self._bias
        logits = logits[:]  # mlx-lm's penalties write into the array that they are given
        if self._repetition:
            logits = self._repetition(mx.array(history[-REPETITION_WINDOW:]), logits)
        if self._reply_penalties and len(history) > self._prompt_length:
            reply = mx.array(history[max(self._prompt_length, len(history) - PENALTY_WINDOW) :])
            for penalise in self._reply_penalties:
                logits = penalise(reply, logits)
        return logits

    def _filters(self, vocabulary_size: int) -> list[Callable[[mx.array], mx.array]]:
        top_p, top_k, min_p = self._sampling.top_p, self._sampling.top_k, self._sampling.min_p
        filters: list[Callable[[mx.array], mx.array]] = []
        if top_p is not None and top_p < 1:
            filters.append(partial(apply_top_p, top_p=max(top_p, 1e-6)))
        if min_p:
            filters.append(partial(apply_min_p, min_p=min_p))
        if top_k and 0 < top_k < vocabulary_size:
            filters.append(partial(apply_top_k, top_k=top_k))
        return filters


def allowed_by(mask: TokenMask, size: int) -> mx.array:
    return mx.array(_allowed(mask, size))


@lru_cache(maxsize=16)
def _allowed(mask: TokenMask, size: int) -> np.ndarray:
    allowed = np.full(size, not mask.allow)
    allowed[[token for token in mask.tokens if token < size]] = mask.allow
    return allowed


def score(logits: mx.array, token: mx.array, alternatives: int) -> tuple[mx.array, mx.array]:
    """The chosen token and the likeliest ones, with the model's own log-probabilities."""
    row = logits[0].astype(mx.float32)
    tokens = token
    if alternatives:
        likeliest = mx.argpartition(-row, alternatives - 1)[:alternatives]
        tokens = mx.concatenate([token, likeliest[mx.argsort(-row[likeliest])]])
    return tokens, row[tokens] - mx.logsumexp(row)
