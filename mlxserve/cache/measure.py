"""What the memory tier charges for the arrays that it keeps."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from mlxserve.cache.entry import CacheEntry, Snapshot, Span, size_of
from mlxserve.cache.footprint import Footprint
from mlxserve.cache.state import ModelState


class Charge(NamedTuple):
    size: int
    num_arrays: int


class Measure:
    """Charges the actual size of the arrays."""

    def span(self, span: Span) -> Charge:
        return Charge(size_of(span.arrays), len(span.arrays))

    def snapshot(self, snapshot: Snapshot, position: int) -> Charge:
        return Charge(snapshot.size, len(snapshot.arrays))

    def context(self, state: ModelState, length: int) -> int:
        return state.size

    def snapshots(self, snapshots: dict[int, Snapshot]) -> int:
        return sum(self.snapshot(snapshot, position).size for position, snapshot in snapshots.items())

    def entry(self, entry: CacheEntry) -> int:
        return sum(self.span(span).size for span in entry.spans) + self.snapshots(entry.snapshots)

    def beyond(self, entry: CacheEntry, stored: CacheEntry) -> int:
        """What `entry` adds to a prefix of itself."""
        added = {at: snapshot for at, snapshot in entry.snapshots.items() if at not in stored.snapshots}
        return self.entry(replace(entry, snapshots=added)) - self.entry(replace(stored, snapshots={}))


@dataclass(frozen=True)
class MeasureByTokens(Measure):
    """Charges by tokens, for the ranks of a cluster: their arrays differ, but all must evict alike."""

    context_footprint: Footprint
    snapshot_footprint: Footprint
    num_arrays: int

    def span(self, span: Span) -> Charge:
        length = span.end - span.start
        return Charge(self.context_footprint.of(length) - self.snapshot_footprint.of(length), self.num_arrays)

    def snapshot(self, snapshot: Snapshot, position: int) -> Charge:
        return Charge(self.snapshot_footprint.of(position), self.num_arrays)

    def context(self, state: ModelState, length: int) -> int:
        return self.context_footprint.of(length)
