"""The one state machine. `Channels` says what each token is; this says what the next must or must not be."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

from mlxserve.core.events import EndedBy, ThinkingReport
from mlxserve.models.vocabulary import Vocabulary
from mlxserve.thinking.calls import CallSyntax
from mlxserve.thinking.channels import Channels, Opening
from mlxserve.thinking.loops import LoopDetector
from mlxserve.thinking.margin import Margin
from mlxserve.thinking.markers import Marker, missing_bytes
from mlxserve.thinking.pacing import UNPACED, Pacing
from mlxserve.thinking.pieces import Channel, Piece
from mlxserve.thinking.plan import SPLIT_CHARACTER_TOKENS, Allowance, closing_tokens, plan_thinking
from mlxserve.thinking.protocols import BlockStyle
from mlxserve.thinking.sentences import LOOK_BACK, ends_a_sentence, sentence_margin

_MOST_BLANK_TOKENS = 4


@dataclass(frozen=True)
class TokenMask:
    tokens: frozenset[int]
    allow: bool = False
    """True allows only these tokens; False bans them."""


@dataclass(frozen=True)
class AnswerRules:
    calls: CallSyntax | None = None
    banned_opener: str = ""
    """The opener of a tool call, if tools are in the prompt but may not be used."""
    has_grammar: bool = False
    verbatim: bool = False
    """The client gets the markup too, so white space need not be sorted."""


class ThinkingBudgetProcessor:
    """Caps one reply's reasoning.

    The caller samples under `mask`, drops a token that it `refuses`, passes the others to `feed`,
    and feeds `forced` tokens before sampling again. Library users get one from `cap_thinking`.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        style: BlockStyle,
        opening: Opening,
        allowance: Allowance,
        message: str | None = None,
        rules: AnswerRules = AnswerRules(),
        pacing: Pacing = UNPACED,
    ) -> None:
        self.plan = plan_thinking(vocabulary, style, opening, allowance, message, pacing)
        style = style.for_reply(may_call=rules.calls is not None)
        headers = style.protocol.headers
        self._vocabulary, self._has_headers, self._has_grammar = vocabulary, bool(headers), rules.has_grammar
        self._may_think = opening.may_think
        chooses_channel = opening is Opening.UNOPENED or (opening is Opening.CLOSED and bool(rules.calls))
        margin = Margin(
            drops_line_breaks=opening is Opening.CLOSED and style.declared,
            drops_space=vocabulary.adds_leading_space or style.has_space_before_answer,
        )
        self._channels = Channels(
            vocabulary,
            style.protocol,
            opening,
            rules.calls,
            None if rules.verbatim else margin,
            calls_end_thinking=not rules.has_grammar,
            expects_header=bool(headers) and chooses_channel,
        )
        self._forces_separator = bool(rules.has_grammar or headers or style.protocol.frame)
        self._unique_prefix, self._may_call = style.protocol.unique_prefix.encode(), rules.calls is not None
        self._separator = vocabulary.encode_within(style.separator)
        self._overhead = self.plan.overhead
        self._tokens_left = math.inf if allowance.limit is None else allowance.limit

        opener = Marker.of(rules.banned_opener, vocabulary)
        self._answer_mask = TokenMask(frozenset(opener.tokens)) if opener.atomic else None
        self.seconds = allowance.seconds
        """A time limit. There is no clock here: the caller keeps it, and calls `end_thinking`."""
        self._loops = LoopDetector() if allowance.stops_loops else None
        self.forced: deque[int] = deque()
        self.ended_by: EndedBy | None = None
        self._asked_to_end: EndedBy | None = None
        self._ends_at = 0  # the number of reasoning tokens at which to do as asked
        self._is_urgent = False
        self._head = self.plan.head
        self._cut_by: EndedBy | None = None
        self._last_bytes = b""
        self._blank_tokens = 0
        self._has_begun_grammar = False
        self._history_length: int | None = None
        if rules.has_grammar and self.plan.expects_block and opening is Opening.UNOPENED:
            self.forced.extend(self._channels.start.tokens)  # or the grammar would leave no way to think
        self._steer()

    @property
    def is_thinking(self) -> bool:
        return self._channels.current is Channel.REASONING

    @property
    def may_pause(self) -> bool:
        """Whether the model is freely writing its thought, and has begun no character, delimiter or call."""
        is_steered = self.forced or self._cut_by or self._asked_to_end
        has_begun = missing_bytes(self._last_bytes) or self._channels.has_possible_call or self._channels.held
        return self.is_thinking and not (is_steered or has_begun)

    @property
    def had_block(self) -> bool:
        return self._channels.had_block

    @property
    def reasoning_tokens(self) -> int:
        return self._channels.reasoning_tokens

    @property
    def grammar_applies(self) -> bool:
        return self._has_grammar and not self.is_thinking and not self.forced

    @property
    def report(self) -> ThinkingReport:
        budget = self.plan.cap.tokens if self.plan.expects_block or self.had_block else None
        return ThinkingReport(budget, self.reasoning_tokens, self.ended_by)

    @property
    def mask(self) -> TokenMask | None:
        if self.is_thinking:
            missing = missing_bytes(self._last_bytes) if self._cut_by else 0
            return TokenMask(self._vocabulary.continuations(missing), allow=True) if missing else None
        if self._channels.current is not Channel.MARKUP:
            return self._answer_mask
        banned = set() if self._may_think else self._reopening_tokens()
        if self.had_block and self._capped and not self._channels.has_answered:
            banned |= self._tokens_that_delay_the_answer()
        banned |= self._answer_mask.tokens if self._answer_mask else set()
        return TokenMask(frozenset(banned)) if banned else None

    def end_thinking(self, cause: EndedBy) -> None:
        """Close the block after the token in flight, or as soon as it opens.

        With the sentence cut, a time limit waits for a few more tokens.
        """
        if cause != "time":
            self._ends_at = 0
        elif not self._asked_to_end and self.plan.pacing.cuts_at_sentences:
            self._ends_at = self.reasoning_tokens + sentence_margin(self.reasoning_tokens)
        self._asked_to_end = self._asked_to_end or cause
        self._is_urgent = self._is_urgent or cause in ("client", "shutdown")

    def end_as_sure(self, last_words: str) -> None:
        """Close the block at a pause. The thought is complete, so it needs no wrap-up."""
        self._cut_by = "sure"
        style = self.plan.style.for_reply(may_call=False)
        self.forced.extend(closing_tokens(self._vocabulary, style, last_words))

    def refuses(self, token: int) -> bool:
        """True if the forced tail takes this token's place."""
        if not self.is_thinking:
            return False
        cause: EndedBy | None = None
        if self._channels.has_possible_call:
            cause = self._reason_to_cut()  # a cut waits for a call, unless this token rules the call out
            if (cause or token in self._vocabulary.stop_tokens) and self._channels.continues_call(token):
                return False
        if not cause and self._capped and token in self._vocabulary.stop_tokens:
            cause = "model"
        if cause := cause or self._reason_to_cut_before(token):
            self._cut_by = self._cut_by or cause
            self._force_close()
        return cause is not None

    def feed(self, token: int) -> list[Piece]:
        channels, chosen = self._channels, not self.forced
        if self.grammar_applies and not self._has_begun_grammar:
            self._has_begun_grammar = True
            channels.keep_white_space()
        if self.forced:
            self.forced.popleft()
        piece, blocks_closed = self._vocabulary.piece(token), channels.blocks_closed
        self._tokens_left -= 1
        self._last_bytes = (self._last_bytes + piece)[-LOOK_BACK:]
        self._blank_tokens += chosen and channels.current is Channel.MARKUP and channels.header is None
        if self._loops and chosen and self.is_thinking and self._loops.is_looping(token):
            self.end_thinking("loop")
        pieces = channels.feed(token, chosen=chosen)
        if channels.blocks_closed > blocks_closed:
            pieces = self._after_close(pieces)
        self._steer()
        return pieces

    def flush(self, *, is_cut: bool = False) -> list[Piece]:
        was_thinking, pieces = self.is_thinking, self._channels.flush(is_cut=is_cut)
        if was_thinking and not self.is_thinking:
            self.ended_by = "model"
        return pieces

    def __call__(self, tokens: Any, logits: Any) -> Any:
        """Act as an mlx-lm logits processor, which sees each token only after it was chosen."""
        if self._history_length is not None:
            if len(tokens) != self._history_length + 1:
                raise ValueError("A ThinkingBudgetProcessor serves one reply, and without a draft model.")
            self.feed(tokens[-1].item())
        self._history_length = len(tokens)
        mask = self.mask
        if self.is_thinking and self._capped and not self.forced:
            self.refuses(logits.argmax().item())
            mask = mask or TokenMask(self._vocabulary.stop_tokens)
        if self.forced:
            mask = TokenMask(frozenset([self.forced[0]]), allow=True)
        if not (mask and mask.tokens):
            return logits
        ids = sorted(mask.tokens)
        if mask.allow:
            kept = 0 if self.forced else logits[:, ids]
            logits[:] = -math.inf
            logits[:, ids] = kept
        else:
            logits[:, ids] = -math.inf
        return logits

    @property
    def _capped(self) -> bool:
        return any(limit is not None for limit in (self.plan.cap.tokens, self.seconds, self._cut_by))

    def _after_close(self, pieces: list[Piece]) -> list[Piece]:
        self.ended_by, self._blank_tokens = self._cut_by or "model", 0
        self._may_think = self._may_think and not self._cut_by
        if self._forces_separator:
            self.forced.extend(self._separator)
        if not self._has_grammar:
            return pieces
        # Text that came in one token with the delimiter was not checked by the grammar.
        return [(Channel.MARKUP if channel is Channel.ANSWER else channel, text) for channel, text in pieces]

    def _steer(self) -> None:
        """Within a thought, queue the opening message, or the closing tokens if a cut is due."""
        if not self.is_thinking or self.forced:
            return
        self.ended_by = None
        # No closing text may land in a call's arguments, so the cut waits while the limit allows.
        if self._channels.has_possible_call and self._has_room_for(0) and not self._is_urgent:
            return
        self._cut_by = self._cut_by or self._reason_to_cut()
        head, self._head = self._head, ()
        if not self._cut_by:
            self.forced.extend(head if self._has_room_for(len(head)) else ())
        else:
            missing = missing_bytes(self._last_bytes)
            if not (missing and self._vocabulary.continuations(missing)):
                self._force_close()

    def _has_room_for(self, tokens: int) -> bool:
        """Whether a cut and an answer still fit after `tokens` more.

        This is checked as the reply grows, since the plan cannot foresee markup such as a second opener.
        """
        spare = self._overhead.separator if self._has_headers else 0
        needed = tokens + SPLIT_CHARACTER_TOKENS + self._overhead.tail + spare + 1
        return not self._capped or self._tokens_left > needed

    def _reason_to_cut(self) -> EndedBy | None:
        if not self._may_think:  # opened in a spelling that the mask did not foresee
            return "budget"
        if self.plan.cap.tokens is not None and self.reasoning_tokens >= self.plan.cap.tokens:
            return self.plan.cap.cause
        if not self._has_room_for(0):
            return "reserve"
        return self._asked_to_end if self.reasoning_tokens >= self._ends_at else None

    def _reason_to_cut_before(self, token: int) -> EndedBy | None:
        """Why to cut before `token`, if a cut is near and the thought has just ended a sentence."""
        if not self.plan.pacing.cuts_at_sentences or self._channels.has_possible_call or self._channels.held:
            return None
        cap = self.plan.cap
        earliest_cut = None if cap.tokens is None else cap.tokens - sentence_margin(cap.tokens)
        is_near_cap = earliest_cut is not None and self.reasoning_tokens >= earliest_cut
        if not (cause := self._asked_to_end or (cap.cause if is_near_cap else None)):
            return None
        piece, end = self._vocabulary.piece(token), self._channels.end.text
        closes_by_itself = end.startswith(piece.lstrip()[: len(end)]) and bool(piece.strip())
        return cause if not closes_by_itself and ends_a_sentence(self._last_bytes, piece) else None

    def _force_close(self) -> None:
        self._channels.dismiss_call()
        written, end = self._channels.held, self._channels.end.text
        if written and end.startswith(written) and not self._channels.end.atomic:
            self.forced.extend(self._vocabulary.encode_within(end[len(written) :].decode(errors="ignore")))
        else:
            self.forced.extend(self.plan.tail)

    def _tokens_that_delay_the_answer(self) -> set[int]:
        """The tokens to ban between the block and the answer. The less room is left, the more there are."""
        start, end = self._channels.start.tokens, self._channels.end.tokens
        banned = set() if self._channels.may_stop else set(self._vocabulary.stop_tokens)
        if self._channels.header is not None:
            return banned
        answer_end = self._channels.answer_end
        if answer_end and (self._channels.has_left_answer or not self._may_call):
            banned.add(answer_end.tokens[0])  # an answer may be empty only for a call to follow
        if self._tokens_left <= len(start) + self._overhead.thinking + self._overhead.shortest_answer:
            banned |= self._vocabulary.fragments | {start[0], end[0]}
        if self._tokens_left <= 1 or self._blank_tokens >= _MOST_BLANK_TOKENS:
            banned |= self._vocabulary.blanks | {end[0]}
        return banned

    def _reopening_tokens(self) -> set[int]:
        """Ban an opener at the first token that could be nothing else."""
        tokens, piece = self._channels.start.tokens, self._vocabulary.piece
        if self._unique_prefix:
            before = b""
            for token in tokens:
                if len(before + piece(token)) >= len(self._unique_prefix):
                    written = self._channels.header or self._channels.held
                    return {token} if written.endswith(before) else set()
                before += piece(token)
        if len(tokens) == 1 or tokens[0] in self._vocabulary.added:
            return {tokens[0]}
        return {tokens[-1]} if self._channels.held == b"".join(map(piece, tokens[:-1])) else set()
