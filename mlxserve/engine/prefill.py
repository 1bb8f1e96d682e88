"""Whose prompt is computed next, and how much of it, so that nobody waits for long."""

from collections.abc import Iterable

from mlxserve.cache.prefix import common_length
from mlxserve.engine.batching import share_a_pass
from mlxserve.engine.sequence import Leader, Sequence, Status
from mlxserve.engine.step import Abilities

CHUNK_SECONDS = 0.8
"""A request that arrives must wait for the chunk that is running."""
MIN_CHUNK = 64
"""Below this, most of a pass goes into reading the weights."""
CAUTIOUS_CHUNK = 256
"""Beside streams, and for a prompt's first chunk, since a token's cost grows with the context before it."""
STREAM_SHARE = 0.25
"""After each chunk of a long prompt, the streams run for this share of the time that it took."""
MIN_GAIN = 16
"""Fewer tokens than this are not worth a wait, or a snapshot."""


class PrefillPolicy:
    def __init__(self, max_chunk: int) -> None:
        self._max_chunk = max_chunk
        self._timed_chunk = MIN_CHUNK
        self._streams_are_due = False
        self._seconds_owed_to_streams = 0.0

    @property
    def yields_to_streams(self) -> bool:
        return self._streams_are_due or self._seconds_owed_to_streams > 0

    def choose(
        self, sequences: list[Sequence], abilities: Abilities, *, beside_streams: bool
    ) -> dict[Sequence, int]:
        """The next pass, from sequences in order of arrival.

        The shortest prompt goes first, so that an agent does not hold up a chat. The oldest ages: once others
        have had a chunk's worth, the next chunk is its own.
        """
        size = self._max_chunk if abilities.streams_experts else min(self._max_chunk, self._timed_chunk)
        if beside_streams:
            size = min(size, CAUTIOUS_CHUNK)
        overdue = sequences[0] if sequences[0].passed_over >= size else None
        first, *others = sorted(
            sequences, key=lambda sequence: (sequence is not overdue, sequence.num_pending)
        )
        if first.request.is_prewarm:
            size = min(size, MIN_CHUNK)
        elif not first.stats.forward_passes and not abilities.streams_experts:
            size = min(size, CAUTIOUS_CHUNK)
        widths = [(sequence, sequence.next_stop - sequence.num_computed) for sequence in (first, *others)]
        return share_a_pass([(first, min(size, widths[0][1])), *widths[1:]], abilities, max_positions=size)

    def record_prefill(self, positions: int, seconds: float, *, has_more: bool) -> None:
        """A small pass costs more for each token, so it only says something if it was slow."""
        if 2 * positions >= min(self._timed_chunk, self._max_chunk) or seconds > CHUNK_SECONDS:
            self._timed_chunk = _chunk_for(positions, seconds)
        elif positions >= MIN_CHUNK:
            self._timed_chunk = max(self._timed_chunk, _chunk_for(positions, seconds))
        self._streams_are_due = True
        self._seconds_owed_to_streams = STREAM_SHARE * seconds if has_more else 0.0

    def record_decode(self, seconds: float, *, made_a_pass: bool) -> None:
        self._streams_are_due = self._streams_are_due and not made_a_pass
        self._seconds_owed_to_streams -= seconds


def _chunk_for(positions: int, seconds: float) -> int:
    """A power of two, so that noise in the timing seldom moves where chunks end."""
    fitting = int(positions * CHUNK_SECONDS / max(seconds, 1e-6))
    return 1 << (max(fitting, MIN_CHUNK).bit_length() - 1)


def find_leader(sequence: Sequence, others: Iterable[Sequence]) -> Leader | None:
    """The running sequence whose prompt has most in common with this one's."""
    leaders = (
        Leader(other, common_length(sequence.prompt[:-1], other.prompt[:-1]))
        for other in others
        if other.status is not Status.FINISHED
    )
    best = max(leaders, key=lambda leader: leader.num_shared, default=None)
    return best if best and best.num_shared >= best.sequence.num_stored + MIN_GAIN else None


def is_worth_a_snapshot(position: int, sequence: Sequence) -> bool:
    """Not if the sequence has passed it, or resumes or takes a snapshot shortly before it."""
    earlier = (point for point in sequence.snapshot_points if point <= position)
    return (
        position >= max(earlier, default=sequence.num_stored) + MIN_GAIN and position > sequence.num_computed
    )
