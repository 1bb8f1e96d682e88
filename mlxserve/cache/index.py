"""The disk cache's files of all models, by rank, so that making room need not look at them.

A file's modification time is its rank. Nothing else is stored, so servers can share the folder, and a crash
leaves no index to repair. A model's folder is listed again only if another process has changed it.
"""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path

from mlxserve.cache.folder import SUFFIX, CacheFolder, Tensors, model_folders, our_files

_ABANDONED_SECONDS = 3600
_HEADER_BYTES_PER_TENSOR = 256


@dataclass(slots=True)
class File:
    rank: int
    size: int


@dataclass
class Listing:
    """One model's folder."""

    changed_at: int | None = None
    files: dict[str, File] = field(default_factory=dict)
    ends: Counter[int] = field(default_factory=Counter)
    """The numbers of tokens at which some file ends."""


class DiskIndex:
    def __init__(self, root: Path, limit: int) -> None:
        self.limit = limit
        self.size = 0
        self._root = root
        self._listings: dict[str, Listing] = {}

    def refresh(self) -> None:
        for folder in {*self._listings, *model_folders(self._root)}:
            self._refresh(folder)

    def listing(self, folder: CacheFolder) -> Listing:
        return self._listings.setdefault(folder.path.name, Listing())

    def set_rank(self, folder: CacheFolder, name: str, rank: int) -> bool:
        """Returns False if the file is not there."""
        try:
            os.utime(folder.path / (name + SUFFIX), ns=(rank, rank))
        except (FileNotFoundError, NotADirectoryError):
            self._forget(folder.path.name, name)
            return False
        if file := self.listing(folder).files.get(name):
            file.rank = rank
        return True

    def write(self, folder: CacheFolder, name: str, tensors: Tensors, rank: int) -> None:
        self._refresh(folder.path.name)
        try:
            self._note(folder.path.name, name, File(rank, folder.write(name, tensors, rank)))
        finally:
            self._note_own_change(folder.path.name)

    def remove(self, folder: CacheFolder, name: str) -> None:
        self._remove(folder.path.name, name)

    def obtainable(self, needed: int, folder: CacheFolder, keep: Container[str], below: float) -> int:
        """How much of `needed` is free, or could be made so by `make_room`."""
        lowest = self._lowest(needed, folder, keep, below)
        removable = sum(self._listings[owner].files[name].size for owner, name in lowest)
        return min(needed, self.limit - self.size + removable)

    def make_room(self, needed: int, folder: CacheFolder, keep: Container[str], below: float) -> bool:
        """Remove the lowest files of any model until `needed` fits, and return whether it does.

        Only files that rank under `below` are removed, and none of those in `folder` that `keep` names.
        """
        for owner, name in self._lowest(needed, folder, keep, below):
            self._remove(owner, name)
        return self.size + needed <= self.limit

    def _lowest(
        self, needed: int, folder: CacheFolder, keep: Container[str], below: float
    ) -> list[tuple[str, str]]:
        """The folder and name of each file that `make_room` would remove."""
        excess, lowest = self.size + needed - self.limit, list[tuple[str, str]]()
        if excess <= 0:
            return lowest
        files = (
            (file, owner, name) for owner, each in self._listings.items() for name, file in each.files.items()
        )
        for file, owner, name in sorted(files, key=lambda each: (each[0].rank, each[1:])):
            if excess <= 0 or file.rank >= below:
                break
            if (actual := _modified_at(self._root / owner / (name + SUFFIX))) and actual > file.rank:
                file.rank = actual  # another server has used it since
            elif owner != folder.path.name or name not in keep:
                lowest.append((owner, name))
                excess -= file.size
        return lowest

    def _remove(self, folder: str, name: str) -> None:
        self._refresh(folder)
        (self._root / folder / (name + SUFFIX)).unlink(missing_ok=True)
        self._forget(folder, name)
        self._note_own_change(folder)

    def _note_own_change(self, folder: str) -> None:
        self._listings[folder].changed_at = _modified_at(self._root / folder)

    def _refresh(self, folder: str) -> None:
        listing = self._listings.setdefault(folder, Listing())
        if (changed_at := _modified_at(self._root / folder)) == listing.changed_at:
            return
        listing.changed_at = changed_at
        found = {file.name.removesuffix(SUFFIX): file for file in our_files(self._root / folder)}
        for name in listing.files.keys() - found.keys():
            self._forget(folder, name)
        for name in found.keys() - listing.files.keys():
            with contextlib.suppress(OSError):  # another server has just removed it
                status = found[name].stat()
                if found[name].name.endswith(SUFFIX):
                    self._note(folder, name, File(status.st_mtime_ns, status.st_size))
                elif status.st_mtime < time.time() - _ABANDONED_SECONDS:  # left by a server that crashed
                    Path(found[name]).unlink()

    def _note(self, folder: str, name: str, file: File) -> None:
        self._forget(folder, name)
        listing = self._listings[folder]
        listing.files[name] = file
        if end := _end_of(name):
            listing.ends[end] += 1
        self.size += file.size

    def _forget(self, folder: str, name: str) -> None:
        listing = self._listings[folder]
        if not (file := listing.files.pop(name, None)):
            return
        self.size -= file.size
        if end := _end_of(name):
            listing.ends[end] -= 1
            if not listing.ends[end]:
                del listing.ends[end]


def header_size(num_tensors: int) -> int:
    """An upper bound on the size of a file's header."""
    return _HEADER_BYTES_PER_TENSOR * (num_tensors + 1)


def _end_of(name: str) -> int | None:
    kind, number, *_ = name.split("-")
    return int(number) if kind != "turn" and number.isdecimal() else None


def _modified_at(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None
