"""One model's requests: `schedule` says what the runner does next, and `update` records what came of it.

There is no MLX here and no clock. Time arrives as the measured cost of each step, and a time limit as a
command, so the same calls always give the same steps.
"""

import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mlxserve.config.settings import Settings
from mlxserve.core.events import EndedBy, Event, Failed, FinishReason, Progress, Started
from mlxserve.engine.generate import planner
from mlxserve.engine.generate.acceptance import Accepted, accept
from mlxserve.engine.generate.chunk_sizes import MIN_CHUNK, TimedPass
from mlxserve.engine.generate.prefill import PrefillPolicy, find_leader, is_worth_a_snapshot
from mlxserve.engine.generate.report import finished_event
from mlxserve.engine.generate.request import GenerationRequest
from mlxserve.engine.generate.sequence import Sequence, Status
from mlxserve.engine.generate.speculation import DraftPolicy
from mlxserve.engine.generate.step import Abilities, CacheHit, Chunk, Drawn, Step, StepResult
from mlxserve.engine.sizes import Workspace
from mlxserve.errors import as_request_error
from mlxserve.output.processor import OutputProcessor
from mlxserve.thinking.trials import Trial

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GrammarQuery:
    """A sequence needs the mask that follows `tokens`, and then one after each token of `draft`."""

    tokens: tuple[int, ...]
    draft: tuple[int, ...]


SchedulerOutput = Event | Progress | GrammarQuery


class Scheduler:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.has_cache = settings.cache_size != 0
        self.abilities = Abilities()
        self.waiting: dict[str, Sequence] = {}
        """The sequences that are not yet admitted, in order of arrival."""
        self.running: dict[str, Sequence] = {}
        """The sequences that are admitted and not yet freed, in order of admission."""
        self._prefills = PrefillPolicy(settings.prefill_size)
        self._abandoned: list[str] = []  # states that are to be freed without being stored
        self._outputs: list[tuple[str, SchedulerOutput]] = []
        self._num_passes = 0

    @property
    def abilities(self) -> Abilities:
        """What the model can do. These are the defaults until it has loaded."""
        return self._abilities

    @abilities.setter
    def abilities(self, abilities: Abilities) -> None:
        self._abilities = abilities
        self._drafts = DraftPolicy(self.settings, abilities)

    # Questions

    @property
    def next_in_line(self) -> Sequence | None:
        """The next to admit. One whose grammar is still compiling is skipped, but keeps its place."""
        return next((sequence for sequence in self.waiting.values() if not sequence.awaits_grammar), None)

    @property
    def has_place(self) -> bool:
        return len(self.running) < self.settings.max_concurrency

    @property
    def unrestored(self) -> list[Sequence]:
        return [*self.waiting.values(), *(each for each in self.running.values() if each.is_starting)]

    def find(self, request_id: str) -> Sequence | None:
        sequence = self.waiting.get(request_id) or self.running.get(request_id)
        return sequence if sequence and sequence.status is not Status.FINISHED else None

    def schedule(self, workspace: Workspace) -> Step | None:
        sequences = list(self.running.values())
        if step := planner.verify_drafts(sequences):
            return step
        step = (
            (Step(frees=list(self._abandoned)) if self._abandoned else None)
            or planner.retire(sequences, workspace, has_cache=self.has_cache)
            or planner.park(sequences, has_cache=self.has_cache)
            or planner.start(sequences)
            or planner.compute(sequences, self.abilities, self._prefills, workspace)
        )
        if step:
            step.rollbacks = {s.id: s.num_rejected for s in sequences if s.num_rejected}
            step.rewinds = [sequence.id for sequence in sequences if sequence.must_rewind]
        return step

    # Commands

    def add(
        self,
        request: GenerationRequest,
        output: OutputProcessor,
        arrival: int,
        *,
        has_cached_pictures: bool = False,
    ) -> Sequence:
        sequence = self.waiting[request.id] = Sequence(request, output, arrival, list(request.prompt))
        sequence.expects_cached_pictures = has_cached_pictures
        return sequence

    def admit(self, sequence: Sequence) -> None:
        del self.waiting[sequence.id]
        self.running[sequence.id] = sequence
        self.extend(sequence)
        sequence.status = Status.STARTING
        if self.abilities.needs_snapshots:
            sequence.snapshot_points = set(sequence.request.snapshot_points)
            sequence.num_snapshots = len(sequence.snapshot_points)
        self._choose_leader(sequence)

    def extend(self, sequence: Sequence) -> None:
        sequence.reserved = sequence.wanted

    def start(self, sequence: Sequence, hit: CacheHit) -> None:
        """Begin to run a sequence that the prompt cache has restored."""
        if sequence.expects_cached_pictures and hit.num_cached < sequence.request.pictures[-1].end:
            # Its pictures were evicted meanwhile, so it queues again, this time for the memory to encode
            # them.
            sequence.expects_cached_pictures = False
            self.park(sequence)
            return
        sequence.status, sequence.leader = Status.RUNNING, None
        sequence.num_computed = sequence.num_stored = hit.num_cached
        sequence.snapshot_points = {point for point in sequence.snapshot_points if point > hit.num_cached}
        self._add_snapshot_point(sequence, hit.num_shared)  # two prompts diverge here, so later ones may too
        if sequence.stats.cached_tokens is None:
            sequence.stats.cached_tokens, sequence.stats.shared_tokens = hit.num_cached, hit.num_shared
            self._outputs.append((sequence.id, Started(len(sequence.request.prompt), hit.num_cached)))
        self._begin_reply_if_prefilled(sequence)

    def park(self, sequence: Sequence) -> None:
        if sequence.has_state:
            sequence.status = Status.PARKING
        else:
            self._abandon_state(sequence)
            self._requeue(sequence)

    def cancel(self, sequence: Sequence) -> None:
        with self._isolating_faults(sequence):
            self._finish(sequence, "cancelled")

    def end_thinking(self, sequence: Sequence, cause: EndedBy) -> None:
        sequence.output.thinking.end_thinking(cause)
        if sequence.output.trial and sequence.is_generating:
            with self._isolating_faults(sequence):
                self._end_trial(sequence)

    def set_grammar_masks(self, sequence: Sequence, masks: tuple[bytes, ...]) -> None:
        sequence.num_grammar_queries = max(0, sequence.num_grammar_queries - 1)
        if not sequence.num_grammar_queries:
            sequence.grammar_masks = masks

    def fail(self, sequence: Sequence, error: Exception) -> None:
        if sequence.status is not Status.FINISHED:
            self._outputs.append((sequence.id, Failed(as_request_error(error))))
        self._abandon_state(sequence)
        self._remove(sequence)

    def fail_step(self, step: Step, error: Exception) -> None:
        """After a failed step, restart each of its sequences alone, since any of them may be the cause.

        A sequence fails if it was already alone, or if it had finished and so cannot be restarted.
        """
        suspects = step.request_ids
        affected = {*suspects, *step.rollbacks, *step.rewinds}
        for sequence in list(self.running.values()):
            is_to_blame = sequence.id in suspects and (len(suspects) == 1 or sequence.runs_alone)
            is_affected = sequence.id in affected
            if is_to_blame or (is_affected and sequence.status is Status.FINISHED):
                self.fail(sequence, error)
            elif is_affected:
                sequence.runs_alone = True
                self._abandon_state(sequence)
                self._requeue(sequence)

    def take_outputs(self) -> list[tuple[str, SchedulerOutput]]:
        outputs, self._outputs = self._outputs, []
        return outputs

    # What came of a step

    def update(self, step: Step, result: StepResult, seconds: float) -> None:
        self._record_housekeeping(step)
        if result.is_interrupted:
            return
        if step.encode and result.is_encoded:
            self.running[step.encode.id].encoded = step.encode.picture
        self._num_passes += bool(step.chunks)
        for chunk in step.chunks:
            self.running[chunk.id].stats.experts.update(result.expert_counts)
            self._record_chunk(self.running[chunk.id], chunk, result)
        accepted = self._record_draws(step, result)
        # A trial or a late grammar cuts a draft short, which says nothing of the drafter.
        judged = {s: each for s, each in accepted.items() if not (s.output.trial or s.num_grammar_queries)}
        kept_of_drafts = {s: each.num_kept if result.drawn[s.id].draft else 0 for s, each in judged.items()}
        self._drafts.record(step, seconds, kept_of_drafts)
        if step.encode:
            self._record_encode_turn(step.encode.id, seconds)
        elif step.is_prefill:
            self._record_prefill_turn(step, seconds)
        elif step.draws or step.chunks:
            self._prefills.record_decode(seconds, made_a_pass=bool(step.chunks))
        for sequence, each in accepted.items():
            if sequence.is_generating:
                with self._isolating_faults(sequence):
                    self._prepare_next_draw(sequence, each.for_grammar)
        for sequence in self.running.values():
            self._begin_trial_if_due(sequence)

    def _record_housekeeping(self, step: Step) -> None:
        for request_id in step.rollbacks:
            self.running[request_id].num_rejected = 0
        for request_id in step.rewinds:
            self.running[request_id].must_rewind = False
        for store in step.stores:
            self.running[store.id].num_stored = store.length
        for request_id in step.frees:
            if request_id in self._abandoned:
                self._abandoned.remove(request_id)
            elif self.running[request_id].status is Status.PARKING:
                self._requeue(self.running[request_id])
            else:
                self._remove(self.running[request_id])
        for restore in step.restores:
            self.running[restore.request.id].status = Status.RESTORING

    def _choose_leader(self, sequence: Sequence) -> None:
        earlier = itertools.takewhile(lambda other: other is not sequence, self.running.values())
        may_follow = self.has_cache and sequence.status is Status.STARTING
        leader = sequence.leader = find_leader(sequence, earlier) if may_follow else None
        if leader and (leader.sequence.needs_prefill or leader.sequence.is_starting):
            self._add_snapshot_point(leader.sequence, leader.num_shared)

    def _add_snapshot_point(self, sequence: Sequence, point: int) -> None:
        if self.abilities.needs_snapshots and is_worth_a_snapshot(point, sequence):
            sequence.snapshot_points.add(point)
            sequence.num_snapshots += 1

    def _record_chunk(self, sequence: Sequence, chunk: Chunk, result: StepResult) -> None:
        """A token that was fed before it was read is counted as computed, unless its draw says otherwise."""
        known = len(chunk.tokens) or 1
        sequence.num_computed += known
        sequence.num_drafted = result.num_drafted.get(chunk.id, 0)
        sequence.last_pass, sequence.last_width = self._num_passes, known + sequence.num_drafted
        sequence.snapshot_points.discard(sequence.num_computed)
        sequence.stats.forward_tokens += sequence.last_width
        sequence.stats.forward_passes += 1
        sequence.stats.drafted += sequence.num_drafted
        if draft := result.shown_drafts.get(chunk.id):
            self._ask_grammar(sequence, GrammarQuery((), tuple(draft)), masks_kept=1)
        if sequence.status is Status.RUNNING and not sequence.output.num_tokens:
            self._begin_reply_if_prefilled(sequence)

    def _begin_reply_if_prefilled(self, sequence: Sequence) -> None:
        if sequence.needs_prefill:
            return
        with self._isolating_faults(sequence):
            if not sequence.request.max_tokens:
                self._finish(sequence, "length")
            elif forced := sequence.output.take_forced():
                sequence.tokens += forced
                self._report(sequence)

    def _record_draws(self, step: Step, result: StepResult) -> dict[Sequence, Accepted]:
        fed_ahead = {chunk.id for chunk in step.chunks if not chunk.tokens}
        accepted = {}
        for draw in step.draws:
            sequence, drawn = self.running[draw.id], result.drawn[draw.id]
            with self._isolating_faults(sequence):
                if trial := sequence.output.trial:
                    self._record_trial_draw(sequence, trial, drawn)
                    continue
                tokens = accept(sequence.output, draw, drawn, fed_ahead=draw.id in fed_ahead)
                self._commit(sequence, tokens)
                accepted[sequence] = tokens
        return accepted

    def _commit(self, sequence: Sequence, accepted: Accepted) -> None:
        """Add the accepted tokens to the sequence, and note how many fed positions must be rolled back."""
        rejected = accepted.num_fed - accepted.num_kept
        if rejected and self.abilities.rollback == "pass":
            rejected = sequence.last_width
        sequence.stats.draws += 1
        sequence.stats.late_drafts += sequence.num_grammar_queries > 0
        sequence.stats.accepted += accepted.num_kept if sequence.num_drafted else 0
        sequence.num_computed = len(sequence.tokens) + accepted.num_fed - rejected
        sequence.num_drafted, sequence.num_rejected = 0, rejected
        sequence.tokens += accepted.tokens
        if sequence.is_generating:
            self._report(sequence)

    def _prepare_next_draw(self, sequence: Sequence, consumed: list[int]) -> None:
        sequence.draft = None if sequence.output.trial else self._drafts.propose(sequence)
        will_check_draft = sequence.draft and sequence.num_pending and sequence.output.follows_grammar
        draft = sequence.draft.tokens if sequence.draft and will_check_draft else ()
        if consumed or draft:
            self._ask_grammar(sequence, GrammarQuery(tuple(consumed), draft), masks_kept=0)

    def _ask_grammar(self, sequence: Sequence, query: GrammarQuery, masks_kept: int) -> None:
        sequence.grammar_masks = sequence.grammar_masks[:masks_kept]
        sequence.num_grammar_queries += 1
        self._outputs.append((sequence.id, query))

    def _record_encode_turn(self, request_id: str, seconds: float) -> None:
        """In taking turns, a slice of encoding counts as the smallest prefill chunk."""
        self._prefills.record_turn(seconds, has_more=True)
        for sequence in self.running.values():
            is_passed_over = sequence.needs_prefill and sequence.id != request_id
            sequence.passed_over = sequence.passed_over + MIN_CHUNK if is_passed_over else 0

    def _record_prefill_turn(self, step: Step, seconds: float) -> None:
        positions = len(step.chunks) * max(chunk.width for chunk in step.chunks)
        prefilling = {sequence.id: sequence for sequence in self.running.values() if sequence.needs_prefill}
        has_more = any(chunk.id in prefilling and not chunk.snapshot for chunk in step.chunks)
        self._prefills.record_turn(seconds, has_more=has_more)
        rows = [self.running[chunk.id] for chunk in step.chunks if chunk.id in self.running]
        timed = TimedPass(positions, max((row.num_computed for row in rows), default=positions), seconds)
        next_size = self._prefills.size_after(timed, was_first=not any(row.chunk_size for row in rows))
        for chunk in step.chunks:
            if served := prefilling.pop(chunk.id, None):
                served.passed_over, served.chunk_size = 0, next_size or served.chunk_size
        for sequence in prefilling.values():
            sequence.passed_over += positions

    # Trials

    def _begin_trial_if_due(self, sequence: Sequence) -> None:
        """A trial begins once the whole thought is computed."""
        trial = sequence.output.trial
        if trial and sequence.is_generating and not (sequence.is_in_trial or sequence.num_pending):
            sequence.mark = len(sequence.tokens)
            sequence.tokens += trial.tokens  # some answer too, if a failed step cut it off

    def _record_trial_draw(self, sequence: Sequence, trial: Trial, drawn: Drawn) -> None:
        sequence.tokens += drawn.tokens
        trial.read(drawn.logprobs[0])
        if trial.verdict:
            self._end_trial(sequence)

    def _end_trial(self, sequence: Sequence) -> None:
        self._return_to_mark(sequence)
        sequence.tokens += sequence.output.end_trial()
        self._report(sequence)

    def _return_to_mark(self, sequence: Sequence) -> None:
        if sequence.mark is not None:
            sequence.must_rewind = sequence.num_computed > sequence.mark
            # A token that was drawn counts even if it was not fed. The rest of a cue does not.
            end = len(sequence.tokens) if sequence.num_pending <= 1 else sequence.num_computed
            sequence.stats.trial_tokens += end - sequence.mark
            del sequence.tokens[sequence.mark :]
            sequence.num_computed, sequence.mark = sequence.mark, None

    # Endings

    @contextmanager
    def _isolating_faults(self, sequence: Sequence) -> Iterator[None]:
        """Turn an exception in handling one reply into the failure of that reply alone."""
        try:
            yield
        except Exception as error:
            log.exception("%s failed", sequence.id)
            self.fail(sequence, error)

    def _finish(self, sequence: Sequence, reason: FinishReason) -> None:
        self._return_to_mark(sequence)
        had_state = sequence.has_state
        if sequence.status is Status.RESTORING:
            self._abandon_state(sequence)
        sequence.output.finish(reason)
        self._report(sequence)
        if not had_state:
            self._remove(sequence)

    def _report(self, sequence: Sequence) -> None:
        output = sequence.output
        progress = Progress(output.thinking.is_thinking, output.thinking.report)
        if output.num_tokens and progress != sequence.progress:
            sequence.progress = progress
            self._outputs.append((sequence.id, progress))
        self._outputs += [(sequence.id, delta) for delta in output.take_deltas()]
        if output.finish_reason:
            with_drafts = self.settings.speculation != "off"
            self._outputs.append((sequence.id, finished_event(sequence, with_drafts=with_drafts)))
            sequence.status = Status.FINISHED

    def _requeue(self, sequence: Sequence) -> None:
        self._remove(sequence)
        self._return_to_mark(sequence)
        sequence.must_rewind = False
        sequence.status, sequence.draft, sequence.leader = Status.WAITING, None, None
        sequence.reserved = sequence.num_computed = sequence.num_stored = 0
        sequence.num_drafted = sequence.num_rejected = 0
        sequence.encoded = None
        by_arrival = sorted([*self.waiting.values(), sequence], key=lambda each: each.arrival)
        self.waiting = {each.id: each for each in by_arrival}

    def _abandon_state(self, sequence: Sequence) -> None:
        """Have the state freed and not stored. A STARTING sequence has one if a step failed midway."""
        if sequence.status is not Status.WAITING and sequence.id not in self._abandoned:
            self._abandoned.append(sequence.id)

    def _remove(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence.id, None)
        self.running.pop(sequence.id, None)
        self._drafts.forget(sequence.id)
        for follower in self.running.values():
            if follower.leader and follower.leader.sequence is sequence:
                self._choose_leader(follower)
