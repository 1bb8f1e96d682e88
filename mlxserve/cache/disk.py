"""One model's disk tier. A file's name is a digest of every token up to its end.

A `span` file holds attention entries from the last block boundary to its end, and a `state` file a snapshot.
Whole blocks never change, so a new turn writes only its own tokens and one part block.
"""

import hashlib
import time
from collections.abc import Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

import numpy as np

from mlxserve.cache.adapters import Arrays
from mlxserve.cache.arrays import from_raw, to_raw
from mlxserve.cache.entry import CacheEntry, Snapshot, Span
from mlxserve.cache.folder import CacheFolder, Tensors
from mlxserve.cache.footprint import BLOCK
from mlxserve.cache.index import DiskIndex, size_on_disk
from mlxserve.cache.policy import ON_DISK, SHORTEST_ON_DISK, Conversation, thinned_out

_WORTH_OF_A_TURN = 2**20  # in tokens: its file is tiny, and all that follows the turn depends on it


class UnreadableFile(Exception):
    def __init__(self, name: str) -> None:
        self.name = name


class _Content(NamedTuple):
    kind: Literal["span", "state"]
    end: int


class DiskTier:
    def __init__(
        self, index: DiskIndex, folder: CacheFolder, number_format: str, needs_snapshots: bool
    ) -> None:
        self.folder = folder
        self._index = index
        self._listing = index.listing(folder)
        self._number_format = number_format
        self._needs_snapshots = needs_snapshots

    def can_hold(self, entry: CacheEntry) -> bool:
        return len(entry) >= SHORTEST_ON_DISK and self._size_for(entry, [len(entry)]) <= self._index.limit

    def reach(self, tokens: np.ndarray, known: int, unreadable: Container[str]) -> int:
        """How far `tokens` can be resumed, given the attention entries of the first `known`."""
        if len(tokens) < SHORTEST_ON_DISK:
            return 0
        self._index.refresh()

        def has(name: str) -> bool:
            return name in self._listing.files and name not in unreadable

        reach, covered = 0, known
        for end, key in self._keys(tokens, self._ends_within(tokens)):
            if _block_start(end) > covered:
                break
            if end <= known or has(f"span-{key}"):
                covered = covered if end % BLOCK else max(covered, end)
                reach = end if not self._needs_snapshots or has(f"state-{key}") else reach
        return reach

    def read_snapshot(self, tokens: np.ndarray) -> Snapshot:
        [(_, key)] = self._keys(tokens, [len(tokens)])
        return Snapshot(_arrays(f"state-{key}", self.folder.read(f"state-{key}")))

    def read_spans(self, tokens: np.ndarray, known: int) -> Iterator[Span]:
        """The attention entries after the first `known`, a file at a time. The next is read meanwhile."""
        ends = [end for end in {*range(BLOCK, len(tokens), BLOCK), len(tokens)} if end > known]
        files = [(end, f"span-{key}") for end, key in self._keys(tokens, ends)]
        with ThreadPoolExecutor(1) as reader:
            reads = (reader.submit(self.folder.read, name) for _, name in files)
            upcoming = next(reads, None)
            for end, name in files:
                current, upcoming = upcoming, next(reads, None)
                assert current
                yield Span(_block_start(end), end, _arrays(name, current.result()))

    def save(self, entry: CacheEntry, conversation: Conversation) -> Iterator[None]:
        """Write what the disk lacks, pausing after each file. It must be able to hold `entry`.

        Its resume points always find room. Its other snapshots are thinned, and rank as spare.
        """
        self._index.refresh()
        on_disk = self._resumable_ends(entry.tokens)
        ends = {*on_disk, *(entry.snapshots if self._needs_snapshots else conversation.resume_points)}
        ends = {end for end in ends if SHORTEST_ON_DISK <= end <= len(entry)}
        points = {len(entry), *(ends & conversation.resume_points)}
        if self._size_for(entry, points) > self._index.limit:
            points = {len(entry)}
        sizes = on_disk | {end: snapshot.size for end, snapshot in entry.snapshots.items() if end in ends}
        thinned = thinned_out(sizes, entry.attention_size, points) if self._needs_snapshots else []

        needed = self._files(entry.tokens, points)
        for name in self._files(entry.tokens, thinned).keys() - needed.keys():
            self._index.remove(self.folder, name)
        spare = self._files(entry.tokens, ends - points - set(thinned))
        spare = {name: content for name, content in spare.items() if name not in needed}
        # Earlier blocks rank higher: later ones are of no use without them.
        rank = int(ON_DISK.rank(conversation.used_at, len(entry)))
        missing = [name for name, content in needed.items() if not self._raise(name, rank - content.end)]
        spare_rank = ON_DISK.spare_rank(conversation.used_at)
        missing_spare = [name for name in spare if not self._lower(name, spare_rank)]

        for name in missing:
            self._write(name, _tensors(entry, needed[name]), rank - needed[name].end, needed)
            yield
        for name in reversed(missing_spare):
            self._write(name, _tensors(entry, spare[name]), spare_rank, needed, below=spare_rank)
            yield
        yield from self.save_turns(keep=needed)

    def save_turns(self, keep: Container[str] = ()) -> Iterator[None]:
        rank = int(ON_DISK.rank(time.time_ns(), _WORTH_OF_A_TURN))
        for name in list(self.folder.deferred):
            tensors = self.folder.deferred.pop(name)
            if not self._raise(name, rank):
                self._write(name, tensors, rank, keep)
                yield
        self._index.make_room(0, self.folder, keep)  # the limit may be lower than it was

    def _write(
        self, name: str, tensors: Tensors | None, rank: int, keep: Container[str], below: int | None = None
    ) -> None:
        if tensors is not None and self._index.make_room(size_on_disk(tensors), self.folder, keep, below):
            self._index.write(self.folder, name, tensors, rank)

    def _raise(self, name: str, rank: int) -> bool:
        """A longer conversation may share the file, and keeps its claim. False if it is not there."""
        file = self._listing.files.get(name)
        return file is not None and self._index.set_rank(self.folder, name, max(rank, file.rank))

    def _lower(self, name: str, rank: int) -> bool:
        file = self._listing.files.get(name)
        return file is not None and (file.rank <= rank or self._index.set_rank(self.folder, name, rank))

    def _size_for(self, entry: CacheEntry, ends: Iterable[int]) -> int:
        per_token = entry.attention_size // len(entry)
        at_each_end = entry.snapshots[len(entry)].size if self._needs_snapshots else 0
        part_blocks = [end % BLOCK for end in ends]
        return per_token * (len(entry) // BLOCK * BLOCK + sum(part_blocks)) + at_each_end * len(part_blocks)

    def _resumable_ends(self, tokens: np.ndarray) -> dict[int, int]:
        """Where earlier turns of `tokens` ended on disk, each with the size of the file that says so."""
        kind, files = "state" if self._needs_snapshots else "span", self._listing.files
        names = ((end, f"{kind}-{key}") for end, key in self._keys(tokens, self._ends_within(tokens)))
        return {end: files[name].size for end, name in names if name in files}

    def _ends_within(self, tokens: np.ndarray) -> list[int]:
        return [end for end in self._listing.ends if end <= len(tokens)]

    def _files(self, tokens: np.ndarray, ends: Iterable[int]) -> dict[str, _Content]:
        """Each file that resuming at `ends` takes, in order."""
        ends, files = set(ends), {}
        for end, key in self._keys(tokens, {*range(BLOCK, max(ends, default=0), BLOCK), *ends}):
            files[f"span-{key}"] = _Content("span", end)
            if self._needs_snapshots and end in ends:
                files[f"state-{key}"] = _Content("state", end)
        return files

    def _keys(self, tokens: np.ndarray, ends: Iterable[int]) -> Iterator[tuple[int, str]]:
        digest, start, words = hashlib.sha256(self._number_format.encode()), 0, tokens.astype("<i4").data
        for end in sorted(ends):
            digest.update(words[start:end])
            yield end, f"{end}-{digest.hexdigest()[:32]}"
            start = end


def _tensors(entry: CacheEntry, content: _Content) -> Tensors | None:
    """None for a snapshot that only the disk had, and that it has lost since."""
    kind, end = content
    part = entry.snapshots.get(end) if kind == "state" else entry.span(_block_start(end), end)
    return {key: to_raw(array) for key, array in part.arrays.items()} if part else None


def _arrays(name: str, tensors: Tensors | None) -> Arrays:
    if tensors is None:
        raise UnreadableFile(name)
    return {key: from_raw(tensor) for key, tensor in tensors.items()}


def _block_start(end: int) -> int:
    return (end - 1) // BLOCK * BLOCK
