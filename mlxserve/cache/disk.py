"""The disk tier. A file's name is a digest of every token up to its end, so lookup needs no index.

A `span` file holds attention entries from the last block boundary to its end, and a `state` file a snapshot.
Whole blocks never change, so a new turn writes only its own tokens and one part block.
"""

import hashlib
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mlxserve.cache.adapters import Arrays
from mlxserve.cache.arrays import from_raw, to_raw
from mlxserve.cache.entry import NOTHING, CacheEntry, Snapshot, Span
from mlxserve.cache.folder import CacheFolder

BLOCK = 256
_READERS = 4


class DiskTier:
    def __init__(self, folder: CacheFolder, number_format: str, needs_snapshots: bool) -> None:
        self._folder = folder
        self._number_format = number_format
        self._needs_snapshots = needs_snapshots

    def find(self, tokens: np.ndarray, beyond: int) -> CacheEntry:
        """The longest stored prefix of `tokens`, if it is longer than `beyond`."""
        present = self._folder.names()
        while end := self._reach(tokens, present, beyond):
            files = self._files(tokens, [end])
            arrays: dict[tuple[str, int], Arrays] = {}
            with ThreadPoolExecutor(_READERS) as pool:
                for name, tensors in zip(files, pool.map(self._folder.read, files), strict=True):
                    if tensors is None:
                        present.remove(name)
                    else:
                        arrays[files[name]] = {key: from_raw(tensor) for key, tensor in tensors.items()}
            if len(arrays) == len(files):
                spans = [
                    Span(_block_start(at), at, part) for (kind, at), part in arrays.items() if kind == "span"
                ]
                snapshots = {end: Snapshot(arrays["state", end])} if self._needs_snapshots else {}
                return CacheEntry(tokens[:end], spans, snapshots)
        return NOTHING

    def save(self, entry: CacheEntry, ends: Iterable[int]) -> Iterator[None]:
        """Write what the disk lacks, pausing after each file so that a request need not wait for all."""
        now = time.time_ns()
        files = self._files(entry.tokens, ends)
        # Earlier blocks count as more recently used: later ones are of no use without them.
        missing = {
            name: place for name, place in files.items() if not self._folder.touch(name, now - place[1])
        }
        per_token = entry.attention_size // len(entry)
        self._folder.make_room(
            sum(
                entry.snapshots[end].size if kind == "state" else per_token * (end - _block_start(end))
                for kind, end in missing.values()
            )
        )
        for name, (kind, end) in missing.items():
            part = entry.snapshots[end] if kind == "state" else entry.span(_block_start(end), end)
            self._folder.write(name, {key: to_raw(array) for key, array in part.arrays.items()})
            self._folder.touch(name, now - end)
            yield

    def _reach(self, tokens: np.ndarray, present: set[str], beyond: int) -> int:
        stated = (name.split("-")[1] for name in present if name.startswith("span-"))
        ends = {int(end) for end in stated if end.isdecimal() and 0 < int(end) <= len(tokens)}
        reach = whole_blocks = 0
        for end, key in self._keys(tokens, ends):
            if _block_start(end) > whole_blocks:
                break
            if f"span-{key}" in present:
                whole_blocks = whole_blocks if end % BLOCK else end
                reach = end if not self._needs_snapshots or f"state-{key}" in present else reach
        return reach if reach > beyond else 0

    def _files(self, tokens: np.ndarray, ends: Iterable[int]) -> dict[str, tuple[str, int]]:
        """The name, kind and end of each file that resuming at `ends` takes."""
        ends = set(ends)
        files = {}
        for end, key in self._keys(tokens, {*range(BLOCK, max(ends), BLOCK), *ends}):
            for kind in ("span", "state") if self._needs_snapshots and end in ends else ("span",):
                files[f"{kind}-{key}"] = kind, end
        return files

    def _keys(self, tokens: np.ndarray, ends: set[int]) -> Iterator[tuple[int, str]]:
        digest, start = hashlib.sha256(self._number_format.encode()), 0
        for end in sorted(ends):
            digest.update(tokens[start:end].astype("<i4").tobytes())
            yield end, f"{end}-{digest.hexdigest()[:32]}"
            start = end


def _block_start(end: int) -> int:
    return (end - 1) // BLOCK * BLOCK
