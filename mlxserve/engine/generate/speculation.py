"""What a sequence drafts: a passage of its own text, some tokens from the model's drafter, or nothing.

A round is a forward pass and the draws from it. It takes one step if the pass runs ahead, and otherwise two.
With `auto`, the rounds' times set the drafter's depth, and pause prompt lookup when it has lost more time
than it saved. A draft widens the pass for every row, so the whole batch has one account of that.
"""

import statistics
from collections import defaultdict, deque
from dataclasses import dataclass, field

from mlxserve.config.settings import Settings
from mlxserve.engine.generate.depth import DepthController, depths_up_to
from mlxserve.engine.generate.lookup import KEY_LENGTH, PromptLookup
from mlxserve.engine.generate.sequence import MAX_SUFFIX, Draft, Sequence
from mlxserve.engine.generate.step import Abilities, Chunk, Step

_LONG_MATCH = 12
_LONGEST_LOOKUP = 31  # with the token before it, a draft then fills one tile of Metal's quantised product
_MAX_LOSSES = 8
# Lookup's account, in plain rounds. Each request that ends adds to it, and plain rounds repay a debt.
_CREDIT_FOR_A_REQUEST, _MAX_CREDIT, _MAX_DEBT = 8, 32, 8
_REPAID_BY_A_ROUND = 1 / 10


@dataclass
class _LookupHistory:
    """How well prompt lookup has done for one sequence."""

    lookup: PromptLookup = field(default_factory=PromptLookup)
    losses: int = 0
    """Each one asks for a longer match."""


@dataclass(slots=True)
class _Pass:
    """A forward pass whose draws are still to come."""

    chunks: list[Chunk]
    seconds: float | None
    """The time of the step that submitted it. None if that step also waited for the pass before."""


class DraftPolicy:
    def __init__(self, settings: Settings, abilities: Abilities) -> None:
        self._abilities = abilities
        self._mode = _usable_mode(settings, abilities)
        self._max_tokens = settings.draft_tokens
        depths = _depths_to_try(self._mode, settings, abilities)
        self._depths = DepthController(depths) if depths else None
        self._histories: defaultdict[str, _LookupHistory] = defaultdict(_LookupHistory)
        self._batch_size = 0
        self._lookup_credit: float = _CREDIT_FOR_A_REQUEST
        # The seconds for each token, in this batch's latest rounds without lookup.
        self._token_seconds: deque[float] = deque(maxlen=5)
        self._pass: _Pass | None = None

    def propose(self, sequence: Sequence) -> Draft | None:
        room, history = sequence.output.tokens_left - 1, self._histories[sequence.id]
        if self._mode == "off" or room <= 0 or sequence.num_pending > MAX_SUFFIX:
            return None
        best, depth = (0, 0) if sequence.has_slow_grammar else self._drafter_depths()
        if self._mode != "model":
            tokens = self._look_up(sequence, history, _LONG_MATCH if best else KEY_LENGTH)
            if tokens:
                return Draft(tuple(tokens[: min(room, self._max_tokens or _LONGEST_LOOKUP)]))
        if depth and self._abilities.drafts_from_hidden and sequence.num_pending > 1:
            # The drafter needs exactly one pending token. An empty draft keeps this pass from running ahead,
            # so that the next one can draft.
            return Draft()
        return Draft(depth=min(room, depth)) if depth else None

    def record(self, step: Step, seconds: float, accepted: dict[Sequence, int]) -> None:
        """`accepted` has the sequences that drew in this step, with how much of its draft each kept."""
        if self._mode in ("off", "lookup"):
            return
        drawn_from, self._pass = self._pass, None
        if drawn_from and step.draws and not step.is_prefill:
            if step.chunks:
                self._record_round(drawn_from, seconds, accepted)
            elif drawn_from.seconds is not None:
                self._record_round(drawn_from, drawn_from.seconds + seconds, accepted)
        if step.chunks and not step.is_prefill:
            if len(step.chunks) != self._batch_size:
                self._batch_size = len(step.chunks)
                self._expect_change()
            # A round with a lookup draft is always timed, so that lookup can be paused.
            is_timed = not step.draws or any(chunk.draft for chunk in step.chunks)
            self._pass = _Pass(step.chunks, seconds if is_timed else None)

    def forget(self, request_id: str) -> None:
        if self._histories.pop(request_id, None):
            share = _CREDIT_FOR_A_REQUEST / (1 + len(self._histories))
            carried = self._lookup_credit if self._histories else 0
            self._lookup_credit = min(carried + share, _MAX_CREDIT)
            self._expect_change()

    def _expect_change(self) -> None:
        self._token_seconds.clear()  # a pass's cost depends on the contexts in it
        if self._depths:
            self._depths.expect_change()

    def _drafter_depths(self) -> tuple[int, int]:
        """The best depth known, and the depth for the next round, which may be an experiment."""
        if not self._depths:
            return 0, 0
        if self._batch_size > 1 and not self._abilities.ragged:  # the planner would drop the draft
            return 0, 0
        return self._depths.best_depth(self._batch_size), self._depths.next_depth(self._batch_size)

    def _look_up(self, sequence: Sequence, history: _LookupHistory, min_match: int) -> list[int]:
        is_unmeasured = self._mode == "auto" and len(self._token_seconds) < 2
        if is_unmeasured or self._lookup_credit < 0:
            return []
        return history.lookup.propose(sequence.tokens, min_match + 2 * history.losses)

    def _record_round(self, drawn_from: _Pass, seconds: float, accepted: dict[Sequence, int]) -> None:
        if looked_up := [chunk.id for chunk in drawn_from.chunks if chunk.draft]:
            if self._mode == "auto" and self._token_seconds:
                self._record_lookup_round(looked_up, seconds, accepted)
            return
        if self._lookup_credit < 0:
            # A larger batch waits longer, since lookup seldom pays there.
            self._lookup_credit += _REPAID_BY_A_ROUND / self._batch_size
        if self._depths:
            self._record_drafter_round(self._depths, drawn_from, seconds, accepted)
        else:
            self._token_seconds.append(seconds)

    def _record_drafter_round(
        self, depths: DepthController, drawn_from: _Pass, seconds: float, accepted: dict[Sequence, int]
    ) -> None:
        depth = max(chunk.draft_depth for chunk in drawn_from.chunks)
        # Where a rejection undoes its whole pass, feeding the tokens again is a part of what drafts cost.
        is_refeeding = depth and self._abilities.rollback == "pass"
        if any(len(chunk.tokens) > 1 for chunk in drawn_from.chunks) and not is_refeeding:
            return
        rows = {chunk.id for chunk in drawn_from.chunks}
        for sequence, count in accepted.items():
            # Tokens that a row asked for and did not get count as wrong.
            depths.acceptance.record(
                sequence.draft.depth if sequence.draft and sequence.id in rows else 0, count
            )
        tokens = depths.record(self._batch_size, depth, seconds)
        self._token_seconds.append(seconds / tokens)

    def _record_lookup_round(
        self, looked_up: list[str], seconds: float, accepted: dict[Sequence, int]
    ) -> None:
        tokens_per_row = 1 + sum(accepted.values()) / self._batch_size
        saved = tokens_per_row - seconds / statistics.median(self._token_seconds)
        self._lookup_credit = min(max(self._lookup_credit + saved, -_MAX_DEBT), _MAX_CREDIT)
        for sequence in accepted:
            if sequence.id in looked_up:
                history = self._histories[sequence.id]
                history.losses = min(max(history.losses + (-1 if saved > 0 else 1), 0), _MAX_LOSSES)


def _usable_mode(settings: Settings, abilities: Abilities) -> str:
    if abilities.rollback == "none":
        return "off"
    if settings.speculation == "model" and not abilities.max_draft_depth:
        return "auto"
    return settings.speculation


def _depths_to_try(mode: str, settings: Settings, abilities: Abilities) -> list[int]:
    """The depths that the model's drafter may be asked for. Empty if it is not to be used."""
    if mode not in ("model", "auto") or not abilities.max_draft_depth:
        return []
    if settings.draft_tokens:
        return [settings.draft_tokens]
    depths = depths_up_to(abilities.max_draft_depth)
    if mode == "model":
        return [depth for depth in depths if depth]
    # Each rejection would cost such a drafter a whole pass in which it cannot draft.
    never_pays = abilities.drafts_from_hidden and abilities.rollback == "pass"
    return [] if never_pays else depths
