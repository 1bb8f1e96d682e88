"""One request inside the engine. Only the scheduler writes to it, and asking it a question changes nothing.

Between steps:

- `tokens` is the prompt and the reply so far. The runner's state holds the first `num_computed` of them,
  followed by either `num_drafted` positions that await their check or `num_rejected` that await a rollback.
- Only a sequence that is RUNNING, PARKING or FINISHED has a state, and that never outgrows `reserved`.
- A running sequence with no pending token has logits waiting in the runner, and its next move is a draw.
- A draft follows the last known token, so a sequence that has drafted has no pending token.
- A picture is encoded before its tokens are fed, and those are fed only in prefill chunks of their own.
- During a trial, `tokens` goes on with its cue and its answer, and nothing is drafted or stored. Afterwards
  the sequence is as it was before, and the runner's state is too once it has rewound.
"""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

import numpy as np

from mlxserve.core.events import Progress
from mlxserve.core.pictures import PlacedPicture
from mlxserve.engine.generate.lookup import MAX_DRAFT
from mlxserve.engine.generate.request import GenerationRequest
from mlxserve.output.processor import OutputProcessor
from mlxserve.thinking.trials import MAX_TRIAL_TOKENS

MAX_SUFFIX = 8
"""Up to this many last tokens of a prompt are fed in the pass that gives the reply's first logits.

Computing logits that nobody uses costs less than one more pass.
"""
MAX_TAIL = 256
"""Likewise, up to this many forced tokens are fed in the pass that gives the next token's logits."""
RESERVED_AT_ONCE = 256 + MAX_DRAFT
"""A reply is given the memory for this many tokens at a time."""


class Status(Enum):
    WAITING = auto()
    """The sequence is in its model's queue."""
    STARTING = auto()
    """The sequence is admitted, and about to get its state from the prompt cache."""
    RESTORING = auto()
    """The prompt cache is filling its state, perhaps from disk."""
    RUNNING = auto()
    PARKING = auto()
    """An older sequence needs its memory. Its state goes into the prompt cache, and then it waits again."""
    FINISHED = auto()
    """Its client has the whole reply. Its state is yet to go into the prompt cache."""


@dataclass(frozen=True)
class Draft:
    """Either tokens, or a number of them to ask the drafter for.

    With neither, it only keeps the next pass from running ahead, so that the one after it can draft.
    """

    tokens: tuple[int, ...] = ()
    depth: int = 0


@dataclass
class Stats:
    cached_tokens: int | None = None
    """None until the sequence first starts."""
    shared_tokens: int = 0
    forward_tokens: int = 0
    forward_passes: int = 0
    drafted: int = 0
    accepted: int = 0
    draws: int = 0
    late_drafts: int = 0
    """Drafts that were dropped because the grammar had not checked them in time."""
    trial_tokens: int = 0
    experts: Counter[str] = field(default_factory=Counter)


@dataclass(eq=False)
class Sequence:
    request: GenerationRequest
    output: OutputProcessor
    arrival: int
    """Its number in the order of arrival, among the requests for all models."""
    tokens: list[int]
    status: Status = Status.WAITING

    reserved: int = 0
    """The tokens that the ledger has set room aside for."""
    num_computed: int = 0
    num_drafted: int = 0
    num_rejected: int = 0
    num_stored: int = 0
    """How many of its tokens the prompt cache is known to have been given."""
    snapshot_points: set[int] = field(default_factory=set)
    """The positions, still ahead, at which a snapshot is to be taken."""
    num_snapshots: int = 0
    """How many snapshots it holds or will take."""
    leader: "Leader | None" = None
    encoded: PlacedPicture | None = None
    """The picture whose features the runner holds for it."""
    expects_cached_pictures: bool = False
    """All its pictures were cached when it arrived, so it is given no memory to encode them."""

    draft: Draft | None = None
    """What it would draft after its last token."""
    grammar_masks: tuple[bytes, ...] = ()
    """The masks for its next token and then for each drafted one. Empty while they are being computed."""
    num_grammar_queries: int = 0
    """How many its grammar has yet to answer. Only the answer to the last is of use."""
    mark: int | None = None
    """During a trial, the length that it will return to."""
    must_rewind: bool = False
    """Its trial is over, but still in the runner's state."""

    last_pass: int = 0
    """The number of the last forward pass that it was in."""
    last_width: int = 0
    """How many positions it had in that pass."""
    passed_over: int = 0
    """Tokens that were prefilled for others since its own last chunk."""
    chunk_size: int | None = None
    """The size for its next prefill chunk, from the time that its last one took."""
    runs_alone: bool = False
    """It was in a batch that failed, so it shares no more passes."""
    progress: Progress | None = None
    """The progress that was last reported to its client."""
    stats: Stats = field(default_factory=Stats)

    @property
    def id(self) -> str:
        return self.request.id

    @cached_property
    def prompt_keys(self) -> np.ndarray:
        return np.array(self.request.keys(self.request.prompt), np.int32)

    @property
    def next_picture(self) -> PlacedPicture | None:
        """The first picture that is not wholly computed."""
        for picture in self.request.pictures:
            if picture.end > self.num_computed:
                return picture
        return None

    @property
    def needs_tower(self) -> bool:
        return self.next_picture is not None and not self.expects_cached_pictures

    @property
    def current_picture(self) -> PlacedPicture | None:
        """The picture that its next token belongs to, if any."""
        picture = self.next_picture
        return picture if picture and picture.start <= self.num_computed else None

    @property
    def needs_own_pass(self) -> bool:
        return self.runs_alone or self.current_picture is not None

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def is_in_trial(self) -> bool:
        return self.mark is not None

    @property
    def has_state(self) -> bool:
        return self.is_generating or self.status is Status.FINISHED

    @property
    def is_generating(self) -> bool:
        return self.status in (Status.RUNNING, Status.PARKING)

    @property
    def is_starting(self) -> bool:
        return self.status in (Status.STARTING, Status.RESTORING)

    @property
    def is_leaving(self) -> bool:
        return self.status in (Status.PARKING, Status.FINISHED)

    @property
    def max_length(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens

    @property
    def wanted(self) -> int:
        """How many tokens its next reservation should be for."""
        return min(self.max_length, len(self.tokens) + RESERVED_AT_ONCE)

    @property
    def needs_room(self) -> bool:
        """Whether its next pass, with a token fed ahead or a draft, might exceed its reservation.

        A trial may follow any pass, and must not wait for memory once it has begun.
        """
        ahead = MAX_DRAFT + MAX_TRIAL_TOKENS * self.request.makes_trials
        reach = min(self.max_length, len(self.tokens) + ahead)
        return self.status is Status.RUNNING and not self.is_in_trial and reach > self.reserved

    @property
    def awaits_grammar(self) -> bool:
        return self.request.grammar is not None and not self.grammar_masks

    @property
    def has_slow_grammar(self) -> bool:
        return self.stats.late_drafts > 2 + self.stats.draws // 16

    @property
    def needs_prefill(self) -> bool:
        if self.status is not Status.RUNNING:
            return False
        if self.snapshot_points or self.next_picture:
            return True
        if self.output.num_tokens:
            return self.num_pending > MAX_TAIL
        return self.num_pending > (MAX_SUFFIX if self.request.max_tokens else 1)

    @property
    def next_stop(self) -> int:
        """How far one prefill chunk may go. The last token is left, since its logits begin the reply."""
        stop = min(self.snapshot_points, default=len(self.tokens) - 1)
        if picture := self.next_picture:
            return min(stop, picture.end if self.current_picture else picture.start)
        return stop

    @property
    def can_decode(self) -> bool:
        if self.is_in_trial:  # even a parking sequence finishes its trial
            return True
        return self.status is Status.RUNNING and not self.needs_prefill and not self.awaits_grammar

    @property
    def reply_may_return(self) -> bool:
        """Whether the next turn's prompt could hold this reply as it was generated."""
        output = self.output
        return self.request.keeps_reasoning or output.assembler.has_calls or not output.thinking.had_block

    def check_invariants(self) -> None:
        assert 0 <= self.num_computed <= len(self.tokens)
        assert self.num_computed + self.num_drafted + self.num_rejected <= self.reserved
        assert not (self.num_drafted and (self.num_rejected or self.num_pending))
        assert max(self.num_drafted, self.num_rejected) <= self.last_width
        assert self.has_state or not (self.num_computed or self.num_drafted or self.num_rejected)
        assert (self.status is Status.FINISHED) == (self.output.finish_reason is not None)
        assert self.output.num_tokens <= self.request.max_tokens
        if self.is_in_trial:
            assert self.is_generating and self.output.trial
            assert not (self.num_drafted or self.draft)
        if self.status is Status.RUNNING:
            assert all(self.num_computed < point < len(self.tokens) for point in self.snapshot_points)


@dataclass(frozen=True)
class Leader:
    """An earlier sequence that is computing the same first tokens."""

    sequence: Sequence
    num_shared: int
