"""One reply, token by token: what may come next, what is forced, when it ends, and what the client sees."""

from collections.abc import Sequence
from dataclasses import replace

from mlxserve.core.events import Delta, FinishReason, TokenLogprob
from mlxserve.core.request import Message
from mlxserve.models.vocabulary import Vocabulary
from mlxserve.output.assembler import ReplyAssembler
from mlxserve.thinking.processor import ThinkingBudgetProcessor, TokenMask
from mlxserve.thinking.trials import Trial, TrialPolicy

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity

Logprobs = Sequence[tuple[int, float]]
"""The chosen token and then the likeliest ones, each with its log-probability."""


class OutputProcessor:
    def __init__(
        self,
        vocabulary: Vocabulary,
        thinking: ThinkingBudgetProcessor,
        assembler: ReplyAssembler,
        max_tokens: int,
        more_stop_tokens: Sequence[int] = (),
    ) -> None:
        self.thinking = thinking
        self.assembler = assembler
        self.num_tokens = 0
        """The reply's tokens as `usage` counts them, with the forced tokens and the stop token."""
        self.finish_reason: FinishReason | None = None
        self._vocabulary = vocabulary
        self._max_tokens = max_tokens
        self._stop_tokens = vocabulary.stop_tokens.union(more_stop_tokens)
        self._deltas: list[Delta] = []
        self.trial: Trial | None = None
        """The trial that must end before the reply goes on."""
        self._trials = TrialPolicy(vocabulary) if thinking.plan.allowance.stops_when_sure else None
        self._held: tuple[int, Logprobs] = (0, ())

    @property
    def tokens_left(self) -> int:
        return self._max_tokens - self.num_tokens

    @property
    def follows_grammar(self) -> bool:
        return self.thinking.grammar_applies

    @property
    def mask(self) -> TokenMask | None:
        """The mask for the next token. There is none while a grammar applies, since that alone decides."""
        return None if self.follows_grammar else self.thinking.mask

    @property
    def message(self) -> Message:
        return self.assembler.message(self.thinking.had_block)

    def accept(self, token: int, logprobs: Logprobs = ()) -> bool:
        """False if the token does not join the text: it stops the reply, is cut, or waits for a trial."""
        if self.thinking.refuses(token):
            return False
        if token in self._stop_tokens:
            self.num_tokens += 1
            self.finish("stop")
            return False
        if self._trials and self.thinking.may_pause:
            self.trial = self._trials.trial_before(token, self.thinking.reasoning_tokens, self.tokens_left)
            if self.trial:
                self._held = token, logprobs
                return False
        self._append(token, logprobs)
        return True

    def end_trial(self) -> list[int]:
        """Go on from a trial, with or without its verdict. Returns the tokens that join the text."""
        trial, self.trial = self.trial, None
        assert trial and self._trials
        self._trials.record(trial)
        if trial.verdict == "sure" and self.thinking.may_pause:
            self.thinking.end_as_sure(trial.last_words)
            return self.take_forced()
        self._append(*self._held)
        return [self._held[0], *self.take_forced()]

    def take_forced(self) -> list[int]:
        """The tokens that must come before the next one is sampled."""
        tokens = []
        while self.thinking.forced and not self.finish_reason:
            tokens.append(token := self.thinking.forced[0])
            self._append(token)
        return tokens

    def finish(self, reason: FinishReason) -> None:
        self._deltas += [
            *self.assembler.feed(self.thinking.flush(is_cut=reason != "stop")),
            *self.assembler.flush(),
        ]
        self.finish_reason = "tool_calls" if reason == "stop" and self.assembler.has_calls else reason

    def take_deltas(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def _append(self, token: int, logprobs: Logprobs = ()) -> None:
        self.num_tokens += 1
        if self.assembler.logprobs:
            self.assembler.logprobs.add(self._describe(token, logprobs))
        self._deltas += self.assembler.feed(self.thinking.feed(token))
        if self._trials and self.thinking.is_thinking:
            self._trials.feed(token)
        if self.assembler.is_complete:
            self.finish("stop")
        elif self.tokens_left <= 0:
            self.finish("length")

    def _describe(self, token: int, logprobs: Logprobs) -> TokenLogprob:
        chosen, *alternatives = [self._entry(*pair) for pair in logprobs] or [self._entry(token, None)]
        return replace(chosen, alternatives=tuple(alternatives))

    def _entry(self, token: int, logprob: float | None) -> TokenLogprob:
        piece = self._vocabulary.piece(token)
        return TokenLogprob(piece, piece.decode(errors="replace"), logprob and max(_LOWEST_LOGPROB, logprob))
