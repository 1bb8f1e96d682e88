"""Which batch holds each sequence's caches. A batch is rebuilt only if its members change or it is full."""

from typing import NamedTuple

from mlxserve.cache.grouping import group_sizes
from mlxserve.runner.batch.attention import Windows
from mlxserve.runner.batch.batch import Batch
from mlxserve.runner.sequence_state import SequenceState


class Members(NamedTuple):
    batch: Batch
    rows: list[SequenceState]


class Batches:
    def __init__(self) -> None:
        self._holding: dict[SequenceState, Members] = {}
        self.other_windows: Windows = ()
        """The windows of other ranks' layers. Rebuilding reorders rows, so all ranks must do it together."""

    def gather(self, widths: dict[SequenceState, int], *, grouped: bool) -> Members:
        """A batch of exactly these sequences, with room for a pass of these widths."""
        widest = max(widths.values())
        current = self._holding.get(next(iter(widths)))
        if current and widths.keys() == set(current.rows) and current.batch.has_room(widest):
            return current
        for state in widths:
            self.release(state)
        rows = sorted(widths, key=lambda state: len(state.tokens) + widths[state])
        sizes = group_sizes([len(state.tokens) + widths[state] for state in rows]) if grouped else [len(rows)]
        batch = Batch(
            [state.context for state in rows],
            [len(state.tokens) for state in rows],
            sizes,
            widest,
            self.other_windows,
        )
        members = Members(batch, rows)
        self._holding |= dict.fromkeys(rows, members)
        return members

    def rollback(self, counts: dict[SequenceState, int]) -> None:
        """Several sequences can only take back their last pass, and so share a batch."""
        if members := self._holding.get(next(iter(counts))):
            members.batch.rollback([counts.get(state, 0) for state in members.rows])
        else:
            for state, count in counts.items():
                state.context.trim(count)
        for state, count in counts.items():
            del state.tokens[-count:]

    def release(self, state: SequenceState) -> None:
        """Give this sequence its own caches back, and likewise the others in its batch."""
        if members := self._holding.get(state):
            for row in members.rows:
                del self._holding[row]
            members.batch.release()
