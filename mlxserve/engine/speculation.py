"""What a sequence drafts: a passage of its own text, some tokens from the model's drafter, or nothing.

A round is a pass and its draws: one step when it runs ahead, and otherwise two. With `auto`, the rounds'
times set the drafter's depth, and pause a sequence's lookup for ever longer while it loses time.
"""

import statistics
from collections import defaultdict, deque
from dataclasses import dataclass, field

from mlxserve.config.settings import Settings
from mlxserve.engine.depth import DepthController, depths_up_to
from mlxserve.engine.lookup import KEY_LENGTH, PromptLookup
from mlxserve.engine.sequence import MAX_SUFFIX, Draft, Sequence
from mlxserve.engine.step import Abilities, Chunk, Step

_LONG_MATCH = 12
_MAX_LOSSES = 8
_MAX_CREDIT_IN_PASSES = 4


@dataclass
class _History:
    lookup: PromptLookup = field(default_factory=PromptLookup)
    losses: int = 0
    seconds_saved: float = 0.0
    paused_until: int = 0


@dataclass(slots=True)
class _Pass:
    """One whose draws are still to come."""

    chunks: list[Chunk]
    seconds: float | None
    """Of the step that submitted it. None if that step also waited for the pass before."""


class DraftPolicy:
    def __init__(self, settings: Settings, abilities: Abilities) -> None:
        self._abilities = abilities
        self._mode = "off" if abilities.rollback == "none" else settings.speculation
        self._max_tokens = settings.draft_tokens
        self._depths: DepthController | None = None
        if self._mode == "model" and not abilities.max_draft_depth:
            self._mode = "auto"
        # Each rejection would cost such a drafter a whole pass in which it cannot draft.
        is_hopeless = abilities.drafts_from_hidden and abilities.rollback == "pass"
        may_draft = self._mode == "model" or (
            self._mode == "auto" and (settings.draft_tokens or not is_hopeless)
        )
        if may_draft and abilities.max_draft_depth:
            depths = [
                depth for depth in depths_up_to(abilities.max_draft_depth) if depth or self._mode == "auto"
            ]
            self._depths = DepthController([settings.draft_tokens] if settings.draft_tokens else depths)
        self._histories: defaultdict[str, _History] = defaultdict(_History)
        self._batch_size = 0
        self._token_seconds: deque[float] = deque(maxlen=5)  # of this batch's rounds without lookup
        self._pass: _Pass | None = None

    def propose(self, sequence: Sequence) -> Draft | None:
        room, history = sequence.output.tokens_left - 1, self._histories[sequence.id]
        if self._mode == "off" or room <= 0 or sequence.num_pending > MAX_SUFFIX:
            return None
        best, depth = self._drafter_depths(sequence)
        if self._mode != "model" or sequence.output.follows_grammar:
            tokens = self._look_up(sequence, history, _LONG_MATCH if best else KEY_LENGTH)
            if tokens:
                return Draft(tuple(tokens[: min(room, self._max_tokens or room)]))
        if depth and self._abilities.drafts_from_hidden and sequence.num_pending > 1:
            return Draft()  # nothing runs ahead of a draft, so the pass after this one can have a real one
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
            is_timed = not step.draws or any(chunk.draft for chunk in step.chunks)  # lookup is always judged
            self._pass = _Pass(step.chunks, seconds if is_timed else None)

    def forget(self, request_id: str) -> None:
        if self._histories.pop(request_id, None):
            self._expect_change()

    def _expect_change(self) -> None:
        self._token_seconds.clear()  # a pass's cost depends on the contexts in it
        if self._depths:
            self._depths.expect_change()

    def _drafter_depths(self, sequence: Sequence) -> tuple[int, int]:
        """The best known, and the one for the next round."""
        # A grammar must see a draft to give its masks, and a drafter's is not read before the pass.
        if not self._depths or sequence.output.follows_grammar:
            return 0, 0
        if self._batch_size > 1 and not self._abilities.ragged:  # the planner would drop the draft
            return 0, 0
        return self._depths.best_depth(self._batch_size), self._depths.next_depth(self._batch_size)

    def _look_up(self, sequence: Sequence, history: _History, min_match: int) -> list[int]:
        is_unmeasured = self._mode == "auto" and len(self._token_seconds) < 2
        if is_unmeasured or len(sequence.tokens) < history.paused_until:
            return []
        return history.lookup.propose(sequence.tokens, min_match + 2 * history.losses)

    def _record_round(self, made: _Pass, seconds: float, accepted: dict[Sequence, int]) -> None:
        if looked_up := [chunk.id for chunk in made.chunks if chunk.draft]:
            if self._mode == "auto" and self._token_seconds:
                self._judge_lookup(looked_up, seconds, accepted)
        elif self._depths:
            self._teach(self._depths, made, seconds, accepted)
        else:
            self._token_seconds.append(seconds)

    def _teach(
        self, depths: DepthController, made: _Pass, seconds: float, accepted: dict[Sequence, int]
    ) -> None:
        depth = max(chunk.draft_depth for chunk in made.chunks)
        # Where a rejection undoes its whole pass, feeding the tokens again is a part of what drafts cost.
        is_refeeding = depth and self._abilities.rollback == "pass"
        if any(len(chunk.tokens) > 1 for chunk in made.chunks) and not is_refeeding:
            return
        rows = {chunk.id for chunk in made.chunks}
        for sequence, count in accepted.items():
            # Whatever a row was asked for and did not get counts as wrong, and so does a grammar's padding.
            wanted = sequence.draft.depth if sequence.draft and sequence.id in rows else 0
            depths.acceptance.record(depth if sequence.output.follows_grammar else wanted, count)
        tokens = depths.record(self._batch_size, depth, seconds)
        self._token_seconds.append(seconds / tokens)

    def _judge_lookup(self, looked_up: list[str], seconds: float, accepted: dict[Sequence, int]) -> None:
        usual = statistics.median(self._token_seconds)
        tokens_per_row = 1 + sum(accepted.values()) / self._batch_size
        saved = tokens_per_row * usual - seconds
        for sequence in accepted:
            if sequence.id not in looked_up:
                continue
            history = self._histories[sequence.id]
            history.seconds_saved = min(history.seconds_saved + saved, _MAX_CREDIT_IN_PASSES * usual)
            if saved > 0:
                history.losses = max(0, history.losses - 1)
            elif history.seconds_saved < 0:
                history.losses, history.seconds_saved = min(history.losses + 1, _MAX_LOSSES), 0.0
                history.paused_until = len(sequence.tokens) + 2**history.losses
