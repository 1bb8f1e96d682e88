"""When a sequence drafts, and how deep. With `auto`, it pauses for ever longer while its drafts lose time."""

import statistics
from collections import defaultdict, deque
from dataclasses import dataclass, field

from mlxserve.engine.lookup import KEY_LENGTH, PromptLookup
from mlxserve.engine.sequence import MAX_SUFFIX, Draft, Sequence
from mlxserve.engine.step import Abilities, Step

_MIN_MODEL_DRAFT, _MAX_MODEL_DRAFT = 2, 8
_MAX_LOSSES = 8
_MAX_CREDIT_IN_PASSES = 4


@dataclass
class _History:
    lookup: PromptLookup = field(default_factory=PromptLookup)
    last_accepted: int = 0
    losses: int = 0
    seconds_saved: float = 0.0
    paused_until: int = 0


class DraftPolicy:
    def __init__(self, mode: str) -> None:
        self._mode = mode
        self._histories: defaultdict[str, _History] = defaultdict(_History)
        self._batch_size = 0
        self._plain_seconds: deque[float] = deque(maxlen=5)  # of this batch's rounds without drafts
        self._pass_seconds: float | None = None  # of a pass whose draws are still to come

    def propose(self, sequence: Sequence, abilities: Abilities) -> Draft | None:
        room, history = sequence.output.tokens_left - 1, self._histories[sequence.id]
        is_unmeasured = self._mode == "auto" and len(self._plain_seconds) < 2
        is_paused = len(sequence.tokens) < history.paused_until
        if (
            self._mode == "off"
            or is_unmeasured
            or is_paused
            or room <= 0
            or sequence.num_pending > MAX_SUFFIX
        ):
            return None
        # A grammar must see a draft to give its masks, and a draft model's is not read before the pass.
        if abilities.max_draft_depth and self._mode != "lookup" and not sequence.output.follows_grammar:
            return Draft(depth=min(room, _MAX_MODEL_DRAFT, history.last_accepted + _MIN_MODEL_DRAFT))
        tokens = history.lookup.propose(sequence.tokens, min_match=KEY_LENGTH + 2 * history.losses)
        return Draft(tuple(tokens[:room])) if tokens else None

    def record(self, step: Step, seconds: float, accepted: dict[Sequence, int]) -> None:
        """`accepted` has the sequences whose drafts this step checked.

        A round is a pass and its draws: one step when it runs ahead, and otherwise two.
        """
        pass_seconds, self._pass_seconds = self._pass_seconds, None
        for sequence, count in accepted.items():
            self._histories[sequence.id].last_accepted = count
        if step.draws and step.chunks:
            self._plain_seconds.append(seconds)
        elif step.draws and pass_seconds is not None:
            if not accepted:
                self._plain_seconds.append(pass_seconds + seconds)
            elif self._mode == "auto" and self._plain_seconds:
                self._judge(accepted, pass_seconds + seconds)
        if step.chunks and not step.is_prefill:
            if len(step.chunks) != self._batch_size:
                self._batch_size = len(step.chunks)
                self._plain_seconds.clear()
            has_drafts = any(chunk.draft or chunk.draft_depth for chunk in step.chunks)
            self._pass_seconds = seconds if has_drafts or not step.draws else None

    def forget(self, request_id: str) -> None:
        if self._histories.pop(request_id, None):
            self._plain_seconds.clear()  # a pass's cost depends on the contexts in it

    def _judge(self, accepted: dict[Sequence, int], seconds: float) -> None:
        plain = statistics.median(self._plain_seconds)
        passes_worth = 1 + sum(accepted.values()) / self._batch_size
        saved = passes_worth * plain - seconds
        for sequence in accepted:
            history = self._histories[sequence.id]
            history.seconds_saved = min(history.seconds_saved + saved, _MAX_CREDIT_IN_PASSES * plain)
            if saved > 0:
                history.losses = max(0, history.losses - 1)
            elif history.seconds_saved < 0:
                history.losses, history.seconds_saved = min(history.losses + 1, _MAX_LOSSES), 0.0
                history.paused_until = len(sequence.tokens) + 2**history.losses
