"""One model's disk tier. A file's name is a digest of every token up to its end.

A `span` file holds attention entries from the last block boundary to its end, and a `state` file a snapshot.
Whole blocks never change, so a new turn writes only its own tokens and one partial block.
"""

import hashlib
import math
import time
from collections.abc import Collection, Container, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

import numpy as np

from mlxserve.cache.adapters import Arrays
from mlxserve.cache.arrays import from_raw, to_raw
from mlxserve.cache.entry import CacheEntry, Snapshot, Span
from mlxserve.cache.folder import DRAFTER, CacheFolder, Tensors
from mlxserve.cache.footprint import BLOCK
from mlxserve.cache.index import DiskIndex, header_size
from mlxserve.cache.policy import ON_DISK, SHORTEST_ON_DISK, SPARE_ODDS, Conversation, thinned_out

# A turn's file is ranked as if it held this many tokens: it is tiny, and all that follows depends on it.
_WORTH_OF_A_TURN = 2**20


class UnreadableFile(Exception):
    def __init__(self, name: str) -> None:
        self.name = name


class _Content(NamedTuple):
    kind: Literal["span", "state"]
    end: int


class DiskTier:
    def __init__(
        self,
        index: DiskIndex,
        folder: CacheFolder,
        number_format: str,
        needs_snapshots: bool,
        drafter_prefix: str | None = None,
    ) -> None:
        self.folder = folder
        self._index = index
        self._listing = index.listing(folder)
        self._number_format = number_format
        self._needs_snapshots = needs_snapshots
        self._drafter_prefix = drafter_prefix

    def can_hold(self, entry: CacheEntry) -> bool:
        return len(entry) >= SHORTEST_ON_DISK and self._size_for(entry, [len(entry)]) <= self._index.limit

    def reach(self, tokens: np.ndarray, known: int, unreadable: Container[str]) -> int:
        """How far `tokens` can be resumed, given the attention entries of the first `known`."""
        if len(tokens) < SHORTEST_ON_DISK:
            return 0
        self._index.refresh()

        def has(name: str) -> bool:
            return name in self._listing.files and name not in unreadable

        # The attention entries of the first `covered` tokens are in memory, or in files of whole blocks.
        reach, covered = 0, known
        for end, key in self._keys(tokens, self._ends_within(tokens)):
            if _block_start(end) > covered:
                break
            if end > known and not has(f"span-{key}"):
                continue
            if end % BLOCK == 0:
                covered = max(covered, end)
            if not self._needs_snapshots or has(f"state-{key}"):
                reach = end
        return reach

    def read_snapshot(self, tokens: np.ndarray) -> Snapshot:
        [(_, key)] = self._keys(tokens, [len(tokens)])
        return Snapshot(self._arrays(f"state-{key}", self.folder.read(f"state-{key}")))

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
                yield Span(_block_start(end), end, self._arrays(name, current.result()))

    def save(self, entry: CacheEntry, conversation: Conversation) -> Generator[None, None, bool]:
        """Write what the disk lacks, pausing after each file. False if there is no room for all of it."""
        self._index.refresh()
        rank = int(ON_DISK.rank(conversation.used_at, len(entry)))
        points, spare_ends = self._choose_ends(entry, conversation)
        missing_spares = self._rank_spares(entry, conversation, points, spare_ends)

        points = self._fit(entry, points, spare_ends, rank)
        needed = self._files(entry.tokens, points)
        # Earlier blocks rank higher: later ones are of no use without them.
        missing = [name for name, content in needed.items() if not self._raise_rank(name, rank - content.end)]
        # Making room sorts all the files, so it is done once for what is surely needed.
        ends = (needed[name].end for name in missing if needed[name].kind == "span")
        size = sum(end - _block_start(end) for end in ends) * (entry.attention_size // len(entry))
        self._index.make_room(size, self.folder, needed, below=rank - len(entry))
        for name in missing:
            if self.folder.was_cleared_since(conversation.used_at):
                return False
            self._write(name, _tensors(entry, needed[name]), rank - needed[name].end, needed)
            yield
        is_whole = len(entry) in points
        if is_whole:
            for name, content, spare_rank in reversed(missing_spares):
                if self.folder.was_cleared_since(conversation.used_at):
                    return False
                if self._write(name, _tensors(entry, content), spare_rank, needed):
                    yield
        yield from self.save_turns(keep=needed)
        return is_whole

    def save_turns(self, keep: Container[str] = ()) -> Iterator[None]:
        """Write the small files that other threads left in `folder.deferred`, pausing after each."""
        rank = int(ON_DISK.rank(time.time_ns(), _WORTH_OF_A_TURN))
        for name, (used_at, tensors) in list(self.folder.deferred.items()):
            is_wanted = not (self.folder.was_cleared_since(used_at) or self._raise_rank(name, rank))
            is_written = is_wanted and self._write(name, tensors, rank, keep)
            self.folder.deferred.pop(name, None)
            if is_written:
                yield
        self._index.make_room(0, self.folder, keep, below=math.inf)  # the limit may be lower than it was

    def _arrays(self, name: str, tensors: Tensors | None) -> Arrays:
        """A file's tensors as arrays, leaving out any that another drafter wrote."""
        if tensors is None:
            raise UnreadableFile(name)
        own = self._drafter_prefix
        wanted = (key for key in tensors if not key.startswith(DRAFTER) or (own and key.startswith(own)))
        return {key: from_raw(tensors[key]) for key in wanted}

    def _choose_ends(self, entry: CacheEntry, conversation: Conversation) -> tuple[set[int], set[int]]:
        """The positions to keep on disk: the resume points, and the spare ends that a fork might need.

        This also removes the files of the ends that are thinned out.
        """
        on_disk = self._resumable_ends(entry.tokens)
        ends = {*on_disk, *(entry.snapshots if self._needs_snapshots else conversation.resume_points)}
        ends = {end for end in ends if SHORTEST_ON_DISK <= end <= len(entry)}
        points = {len(entry), *(ends & conversation.resume_points)}
        if self._needs_snapshots:
            sizes = on_disk | {end: each.size for end, each in entry.snapshots.items() if end in ends}
            thinned = thinned_out(sizes, entry.attention_size, points)
            for name in self._files(entry.tokens, thinned).keys() - self._files(entry.tokens, points).keys():
                self._index.remove(self.folder, name)
            ends -= set(thinned)
        return points, ends - points

    def _rank_spares(
        self, entry: CacheEntry, conversation: Conversation, points: set[int], spare_ends: set[int]
    ) -> list[tuple[str, _Content, int]]:
        """Rank the files that only spare ends need. Returns those that are not on disk, with their ranks."""
        # Without snapshots any prefix can be restored, so an older ending would save less than one block.
        worth = (len(entry) if self._needs_snapshots else BLOCK) / SPARE_ODDS
        rank = int(ON_DISK.rank(conversation.used_at, worth))
        needed, missing = self._files(entry.tokens, points), []
        for name, content in self._files(entry.tokens, spare_ends).items():
            if name not in needed and not self._set_rank(name, rank + content.end):
                missing.append((name, content, rank + content.end))
        return missing

    def _fit(self, entry: CacheEntry, points: set[int], spare_ends: set[int], rank: int) -> set[int]:
        """All of `points` if evicting lower-ranked files makes room, or else the furthest end that fits."""
        own = self._files(entry.tokens, points)
        present = sum(file.size for name in own if (file := self._listing.files.get(name)))
        wanted = self._size_for(entry, points)
        room = present + self._index.obtainable(max(0, wanted - present), self.folder, own, below=rank)
        if wanted <= room:
            return points
        blocks = () if self._needs_snapshots else range(SHORTEST_ON_DISK, len(entry), BLOCK)
        ends = sorted({*points, *spare_ends, *blocks}, reverse=True)
        return next(({end} for end in ends if self._size_for(entry, [end]) <= room), set())

    def _write(self, name: str, tensors: Tensors | None, rank: int, keep: Container[str]) -> bool:
        if tensors is None:
            return False
        size = header_size(len(tensors)) + sum(len(tensor.data) for tensor in tensors.values())
        if not self._index.make_room(size, self.folder, keep, below=rank):
            return False
        self._index.write(self.folder, name, tensors, rank)
        return True

    def _raise_rank(self, name: str, rank: int) -> bool:
        """Never lowers a rank, since a longer conversation may share the file. False if it is not there."""
        file = self._listing.files.get(name)
        return file is not None and self._index.set_rank(self.folder, name, max(rank, file.rank))

    def _set_rank(self, name: str, rank: int) -> bool:
        return name in self._listing.files and self._index.set_rank(self.folder, name, rank)

    def _size_for(self, entry: CacheEntry, ends: Collection[int]) -> int:
        """An upper bound on the size of the files that are needed to resume at `ends`."""
        blocks, arrays = max(ends) // BLOCK, entry.spans[0].arrays
        tokens = blocks * BLOCK + sum(end % BLOCK for end in ends)
        size = tokens * (entry.attention_size // len(entry)) + (blocks + len(ends)) * header_size(len(arrays))
        if last := entry.snapshots.get(len(entry)):
            size += len(ends) * (last.size + header_size(len(last.arrays)))
        return size

    def _resumable_ends(self, tokens: np.ndarray) -> dict[int, int]:
        """The positions at which `tokens` can be resumed from disk, each with the size of its last file."""
        kind, files = "state" if self._needs_snapshots else "span", self._listing.files
        names = ((end, f"{kind}-{key}") for end, key in self._keys(tokens, self._ends_within(tokens)))
        return {end: files[name].size for end, name in names if name in files}

    def _ends_within(self, tokens: np.ndarray) -> list[int]:
        return [end for end in self._listing.ends if end <= len(tokens)]

    def _files(self, tokens: np.ndarray, ends: Iterable[int]) -> dict[str, _Content]:
        """The files that are needed to resume at `ends`, in order."""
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
    """What a file is to hold. None for a snapshot that only the disk had, and has since lost."""
    kind, end = content
    part = entry.snapshots.get(end) if kind == "state" else entry.span(_block_start(end), end)
    return to_raw(part.arrays) if part else None


def _block_start(end: int) -> int:
    return (end - 1) // BLOCK * BLOCK
