"""Whose prompt is computed next, and how much of it, so that nobody waits for long."""

from collections.abc import Iterable

from mlxserve.cache.prefix import common_length
from mlxserve.engine.generate.batching import share_a_pass
from mlxserve.engine.generate.chunk_sizes import CAUTIOUS_CHUNK, MIN_CHUNK, ChunkSizes, TimedPass
from mlxserve.engine.generate.sequence import Leader, Sequence
from mlxserve.engine.generate.step import Abilities
from mlxserve.engine.sizes import ModelSizes, Workspace

STREAM_SHARE = 0.25
"""After each chunk of a long prompt, the streams run for this share of the time that it took."""
MIN_GAIN = 16
"""Fewer tokens than this are not worth a wait, or a snapshot."""


class PrefillPolicy:
    def __init__(self, max_chunk: int) -> None:
        self._max_chunk = max_chunk
        self._sizes = ChunkSizes(max_chunk)
        self._first_chunk = MIN_CHUNK
        self._streams_are_due = False
        self._seconds_owed_to_streams = 0.0

    @property
    def yields_to_streams(self) -> bool:
        return self._streams_are_due or self._seconds_owed_to_streams > 0

    def choose(
        self, sequences: list[Sequence], abilities: Abilities, workspace: Workspace
    ) -> dict[Sequence, int]:
        """The next prefill pass, from all admitted sequences in order of arrival.

        The prompt with the fewest tokens to go comes first, so that an agent does not hold up a chat. So that
        the oldest prompt does not starve, it gets the next chunk once the others have had a chunk's worth.
        """
        beside_streams = any(sequence.can_decode for sequence in sequences)
        goals = {sequence: _goal(sequence, sequences) for sequence in sequences if sequence.needs_prefill}
        order = sorted(goals, key=lambda sequence: goals[sequence] - sequence.num_computed)
        oldest = next(iter(goals))

        def chunk_size(sequence: Sequence) -> int:
            size = self._chunk_size(sequence, abilities, workspace.sizes, beside_streams)
            return workspace.fit(size, sequence.num_computed)

        if oldest.passed_over >= chunk_size(order[0]):
            order.insert(0, order.pop(order.index(oldest)))
        if (picture := order[0].current_picture) and picture.layout.is_indivisible:
            return {order[0]: picture.end - picture.start}
        size = chunk_size(order[0])
        order = [sequence for sequence in order if workspace.fit(size, sequence.num_computed) == size]
        widths = {s: min(goals[s], s.next_stop) - s.num_computed for s in order}
        widths[order[0]] = min(size, widths[order[0]])
        rows = share_a_pass(widths.items(), abilities, max_positions=size)
        while len(rows) > 1 and not _fit_together(rows, workspace):
            rows.popitem()
        return rows

    def record_turn(self, seconds: float, *, has_more: bool) -> None:
        self._streams_are_due = True
        self._seconds_owed_to_streams = STREAM_SHARE * seconds if has_more else 0.0

    def size_after(self, timed: TimedPass, *, was_first: bool) -> int | None:
        """The size for these prompts' next chunk, or None if the pass was too small to time."""
        if 2 * timed.width < MIN_CHUNK:
            return None
        if not was_first:  # a first chunk may also have compiled kernels, or woken the GPU
            self._sizes.learn_from(timed)
        size = self._sizes.after(timed)
        self._first_chunk = min(size, CAUTIOUS_CHUNK)
        return size

    def record_decode(self, seconds: float, *, made_a_pass: bool) -> None:
        self._streams_are_due = self._streams_are_due and not made_a_pass
        self._seconds_owed_to_streams -= seconds

    def _chunk_size(
        self, sequence: Sequence, abilities: Abilities, sizes: ModelSizes, beside_streams: bool
    ) -> int:
        if abilities.streams_experts:  # each chunk reads all the experts, and a cancel can interrupt it
            size = self._max_chunk
        elif sequence.request.is_prewarm:  # a real request must wait for the chunk that is running
            size = MIN_CHUNK
        elif sequence.chunk_size:
            is_narrowed = sequence.chunk_size < min(self._max_chunk, sequence.num_pending // 2)
            may_experiment = is_narrowed and not beside_streams and sequence.num_pending > 2 * CAUTIOUS_CHUNK
            experiment = may_experiment and self._sizes.experiment(sequence.num_computed, sizes)
            size = experiment or sequence.chunk_size
        else:
            size = self._first_chunk
        return min(size, self._max_chunk, CAUTIOUS_CHUNK if beside_streams else size)


def _fit_together(rows: dict[Sequence, int], workspace: Workspace) -> bool:
    """Some of a pass's memory goes with each row's context, however few tokens the row has."""
    width, start = max(rows.values()), max(sequence.num_computed for sequence in rows)
    return workspace.fit(width, start, rows=len(rows)) == width


def _goal(sequence: Sequence, sequences: list[Sequence]) -> int:
    """The next position that a request waits for: the end of a prefix that it shares, or of the prompt."""
    leaders = (other.leader for other in sequences if other.leader and other.leader.sequence is sequence)
    shared = (leader.num_shared for leader in leaders if leader.num_shared > sequence.num_computed)
    return min(shared, default=len(sequence.tokens))


def find_leader(sequence: Sequence, others: Iterable[Sequence]) -> Leader | None:
    """The running sequence whose prompt has most in common with this one's."""
    leaders = (
        Leader(other, common_length(sequence.prompt_keys[:-1], other.prompt_keys[:-1]))
        for other in others
        if not other.is_leaving
    )
    best = max(leaders, key=lambda leader: leader.num_shared, default=None)
    return best if best and best.num_shared >= best.sequence.num_stored + MIN_GAIN else None


def is_worth_a_snapshot(position: int, sequence: Sequence) -> bool:
    """False if the sequence is past `position`, or resumes or takes a snapshot shortly before it."""
    if any(picture.start < position < picture.end for picture in sequence.request.pictures):
        return False  # prompts never diverge inside a picture, and a pass may be unable to end there
    earlier = (point for point in sequence.snapshot_points if point <= position)
    return (
        position >= max(earlier, default=sequence.num_stored) + MIN_GAIN and position > sequence.num_computed
    )
