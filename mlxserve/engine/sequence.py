"""One request inside the engine: its tokens, its progress and its result."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import mlx.core as mx
import numpy as np

from mlxserve.cache.entry import Snapshot
from mlxserve.cache.state import ModelState
from mlxserve.core.events import Event, Failed, Finished, FinishReason, Started, TokenLogprob, Usage
from mlxserve.engine.commands import GenerationRequest, RequestEvent
from mlxserve.engine.speculation import Speculator
from mlxserve.errors import MlxserveError, as_request_error
from mlxserve.runner.sampling import Sampler, allowed_by, score

log = logging.getLogger(__name__)

LONGEST_RIDE = 6
"""Up to this many known tokens go through ordinary steps, rather than a prefill of their own."""

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(slots=True)
class Choice:
    """A token that may still be computing."""

    token: mx.array
    scores: tuple[mx.array, ...] = ()


class Sequence:
    """`tokens[:num_computed]` are in the model's state. The rest are known and wait for a forward pass."""

    state: ModelState

    def __init__(self, job: GenerationRequest, notify: Callable[[RequestEvent], None]) -> None:
        self.job = job
        self.tokens = list(job.prompt)
        self.num_computed = 0
        self.overfed = 0
        """Of the `num_computed` tokens, how many at the end turned out not to belong to the reply."""
        self.snapshot_points: set[int] = set()
        self.snapshots: dict[int, Snapshot] = {}
        self.speculator: Speculator | None = None
        self.runs_alone = False
        self.may_ride = False
        """It is among others, whose steps its last few prompt tokens can share."""
        self._is_replying = False
        self.done = False
        self.failed = False
        self.sampler = Sampler(job.sampling, len(job.prompt))
        self.meters: list[Callable[[], dict[str, float]]] = []
        self._notify = notify
        self._cached = 0
        self._shared: int | None = None
        self._completion_tokens = 0
        self._arrived = time.perf_counter()
        self._started: float | None = None
        self._prefilled: float | None = None

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def tokens_left(self) -> int:
        return self.job.limit - self._completion_tokens

    @property
    def takes_argmax(self) -> bool:
        return (
            self.sampler.is_argmax
            and self.job.top_logprobs is None
            and self.job.processor.mask is None
            and not self.job.processor.grammar_applies
        )

    @property
    def has_output(self) -> bool:
        return self._completion_tokens > 0

    @property
    def is_prefilled(self) -> bool:
        """A generation suffix goes with the first step: a few unused logits cost less than one more pass."""
        if self._is_replying:
            return self.pending <= self.job.model.settings.prefill_size
        at_last_fork = self.num_computed == max(self.snapshot_points, default=None) and self.job.limit > 0
        return self.pending <= (LONGEST_RIDE if at_last_fork or self.may_ride else 1)

    @cached_property
    def prompt_array(self) -> np.ndarray:
        return np.array(self.job.prompt, np.int32)

    @property
    def reply_may_return(self) -> bool:
        return self.job.keeps_reasoning or bool(self.job.assembler.calls) or not self.job.processor.had_block

    def mark_started(self) -> None:
        self._started = self._started or time.perf_counter()

    def resume(self, state: ModelState, cached: int, shared: int) -> None:
        self.state, self.num_computed, self.overfed, self._is_replying = state, cached, 0, False
        if self._shared is None:
            self._cached, self._shared = cached, shared
            self._emit(Started(len(self.job.prompt), cached))

    def take_state(self) -> ModelState:
        """For a batch to merge. Keeping it here too would double its memory."""
        state = self.state
        del self.state
        return state

    def begin_reply(self) -> None:
        self._is_replying = True
        if self.tokens_left <= 0:
            self.finish("length")
        self._take_forced()

    def choose(self, logits: mx.array) -> Choice:
        if self.job.grammar and self.job.processor.grammar_applies:
            allowed: mx.array | None = mx.array(self.job.grammar.allowed(logits.shape[-1]))
        else:
            allowed = allowed_by(mask, logits.shape[-1]) if (mask := self.job.processor.mask) else None
        token = self.sampler.sample(logits, self.tokens, allowed)
        if self.job.top_logprobs is None:
            return Choice(token)
        return Choice(token, score(logits, token, self.job.top_logprobs))

    def accept(self, token: int, scores: tuple[mx.array, ...] = ()) -> bool:
        """Take a sampled token and whatever it forces. False if the token itself is not in `tokens`."""
        if self.done:
            return False
        self._prefilled = self._prefilled or time.perf_counter()
        kept = False
        try:
            if self.job.processor.refuses(token):
                pass
            elif token in self.job.model.vocabulary.stop_tokens:
                self._completion_tokens += 1
                self.finish("stop")
            else:
                kept = True
                if self.job.grammar and self.job.processor.grammar_applies:
                    self.job.grammar.consume(token)
                self._append(token, self._logprob(scores) if scores else None)
            self._take_forced()
        except Exception as error:
            self.fail(error)
        return kept

    def finish(self, reason: FinishReason) -> None:
        if self.done:
            return
        processor, assembler = self.job.processor, self.job.assembler
        for delta in (*assembler.feed(processor.flush()), *assembler.flush()):
            self._emit(delta)
        self._emit(
            Finished(
                reason="tool_calls" if reason == "stop" and assembler.calls else reason,
                stop_sequence=assembler.stop_sequence,
                message=assembler.message(processor.had_block),
                logprobs=tuple(assembler.logprobs),
                usage=Usage(len(self.job.prompt), self._cached, self._completion_tokens, self._shared or 0),
                thinking=processor.report,
                timings=self._timings(),
                tokens=() if assembler.dropped_calls else tuple(self.tokens[len(self.job.prompt) :]),
            )
        )
        self._end()

    def fail(self, error: BaseException) -> None:
        if not isinstance(error, MlxserveError):
            log.error("%s failed", self.job.id, exc_info=error)
        if not self.done:
            self._emit(Failed(as_request_error(error)))
        self.failed = True
        self._end()

    def _end(self) -> None:
        self.done = True
        if self.job.grammar:
            self.job.grammar.close()

    def _take_forced(self) -> None:
        while self.job.processor.forced and not self.done:
            self._prefilled = self._prefilled or time.perf_counter()
            token = self.job.processor.forced[0]
            unscored = TokenLogprob(self.job.model.vocabulary.piece(token), None)
            self._append(token, None if self.job.top_logprobs is None else unscored)

    def _append(self, token: int, logprob: TokenLogprob | None = None) -> None:
        self.tokens.append(token)
        self._completion_tokens += 1
        for delta in self.job.assembler.feed(self.job.processor.feed(token), logprob):
            self._emit(delta)
        if self.job.assembler.is_complete:
            self.finish("stop")
        elif self.tokens_left <= 0:
            self.finish("length")

    def _logprob(self, scores: tuple[mx.array, ...]) -> TokenLogprob:
        tokens, logprobs = cast(list[int], scores[0].tolist()), cast(list[float], scores[1].tolist())
        chosen, *alternatives = (
            TokenLogprob(self.job.model.vocabulary.piece(token), max(_LOWEST_LOGPROB, logprob))
            for token, logprob in zip(tokens, logprobs, strict=True)
        )
        return TokenLogprob(chosen.piece, chosen.logprob, tuple(alternatives))

    def _timings(self) -> dict[str, float]:
        now = time.perf_counter()
        started, prefilled = self._started or now, self._prefilled or now
        prompt_length = len(self.job.prompt)
        computed = max(
            0, (prompt_length if self.has_output else min(self.num_computed, prompt_length)) - self._cached
        )
        return {
            "queue_ms": round(1000 * (started - self._arrived), 1),
            "cache_n": self._cached,
            "prompt_n": computed,
            "prompt_ms": round(1000 * (prefilled - started), 1),
            "prompt_per_second": _rate(computed, prefilled - started),
            "predicted_n": self._completion_tokens,
            "predicted_ms": round(1000 * (now - prefilled), 1),
            # The first token is the prefill's.
            "predicted_per_second": _rate(self._completion_tokens - 1, now - prefilled),
            **{name: value for meter in self.meters for name, value in meter().items()},
        }

    def _emit(self, event: Event) -> None:
        self._notify(RequestEvent(self.job.id, event))


def _rate(tokens: int, seconds: float) -> float:
    return round(tokens / seconds, 2) if tokens > 0 and seconds > 0 else 0.0
