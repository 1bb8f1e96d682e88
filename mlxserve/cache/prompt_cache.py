"""One model's prompt cache: what goes into which tier, and when."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mlxserve.cache.disk import DiskTier
from mlxserve.cache.entry import NOTHING, CacheEntry
from mlxserve.cache.folder import SHORTEST_CONVERSATION, CacheFolder
from mlxserve.cache.prefix import common_length
from mlxserve.cache.state import ModelState
from mlxserve.cache.tree import PrefixTree
from mlxserve.core.request import Purpose
from mlxserve.errors import first_line
from mlxserve.system.host import format_bytes

log = logging.getLogger(__name__)

_MOST_UNSAVED = 64
_MOST_HELD_BYTES = 256 * 2**20
_MOST_ASIDES = 8


@dataclass(frozen=True)
class Hit:
    entry: CacheEntry
    shared: int
    """Where the prompt leaves the nearest entry. Without a snapshot there, `entry` is shorter."""


@dataclass(eq=False)
class _Unsaved:
    tokens: np.ndarray
    snapshot_points: Sequence[int]
    held: CacheEntry | None
    """Kept here until it is written, because the memory tier has no room for it."""


class PromptCache:
    def __init__(
        self, example: ModelState, limit: int, folder: CacheFolder | None, number_format: str
    ) -> None:
        self.limit = limit
        self._folder = folder
        self._needs_snapshots = example.needs_snapshots
        self._tree = PrefixTree()
        self._disk = (
            DiskTier(folder, number_format, self._needs_snapshots)
            if folder and not example.is_opaque
            else None
        )
        self._unsaved: list[_Unsaved] = []
        self._chat = NOTHING.tokens
        self._asides = 0

    @property
    def size(self) -> int:
        return self._tree.size + sum(_size(unsaved.held) for unsaved in self._unsaved if unsaved.held)

    @property
    def wants_snapshots(self) -> bool:
        return self._needs_snapshots and bool(self.limit)

    def find(self, prompt: Sequence[int]) -> Hit:
        if not self.limit:
            return Hit(NOTHING, 0)
        tokens = np.array(prompt, np.int32)
        self._tree.use(tokens)
        stored = [self._tree.find(tokens)]
        for unsaved in self._unsaved:
            if unsaved.held:
                stored.append(unsaved.held.prefix(common_length(unsaved.tokens, tokens)))
        best = max(map(self._resumable, stored), key=len)
        if self._disk and len(tokens) >= SHORTEST_CONVERSATION:
            # Reading a whole conversation back is worth it only for a real gain over memory.
            best = max(best, self._disk.find(tokens, len(best) + len(best) // 50), key=len)
        return Hit(best, max(map(len, [best, *stored])))

    def store(self, entry: CacheEntry, snapshot_points: Sequence[int], purpose: Purpose) -> None:
        entry = self._resumable(entry)
        if not self.limit or not len(entry):
            return
        size = _size(entry)
        to_disk = self._disk is not None and len(entry) >= SHORTEST_CONVERSATION
        if size <= self.limit:
            self._insert(entry, snapshot_points, purpose)
        elif purpose == "prewarm":
            return
        else:
            fate = "It goes to disk" if to_disk else "It is not kept"
            log.info("No room for %d tokens (%s) in --cache-size. %s.", len(entry), format_bytes(size), fate)
        if to_disk:
            self._queue(_Unsaved(entry.tokens, snapshot_points, None if size <= self.limit else entry))

    def shrink(self, limit: int) -> None:
        if self.size > limit:
            self._unsaved = [unsaved for unsaved in self._unsaved if not unsaved.held]
            self._tree.evict(limit)

    def save(self) -> Iterator[None]:
        """Write to disk, a file at a time. Abandoning this loses nothing: the next call carries on."""
        if not self._folder:
            return
        if not self._disk:
            self._folder.deferred.clear()
            return
        try:
            while self._unsaved:
                unsaved = self._unsaved[0]
                entry = self._resumable(unsaved.held or self._tree.find(unsaved.tokens))
                if _size(entry) > self._folder.limit:
                    log.info("No room for %d tokens in --disk-cache-size.", len(entry))
                elif len(entry) >= SHORTEST_CONVERSATION:
                    snapshot_points = [
                        at
                        for at in unsaved.snapshot_points
                        if at in entry.snapshots or not self._needs_snapshots
                    ]
                    ends = [point for point in snapshot_points if SHORTEST_CONVERSATION <= point < len(entry)]
                    yield from self._disk.save(entry, [*ends, len(entry)])
                self._unsaved.remove(unsaved)
            for name in list(self._folder.deferred):
                tensors = self._folder.deferred.pop(name)
                if not self._folder.touch(name, time.time_ns()):
                    self._folder.write(name, tensors)
                    yield
            self._folder.make_room(0)
        except Exception as error:
            log.warning("Cannot write the disk cache in %s: %s.", self._folder.root, first_line(error))
            self._unsaved.clear()
            self._folder.deferred.clear()

    def _insert(self, entry: CacheEntry, snapshot_points: Sequence[int], purpose: Purpose) -> None:
        self._tree.insert(entry, snapshot_points)
        # Neither a title, nor a prewarmed next turn, may push out the chat that it is about.
        is_aside = purpose == "prewarm" or (purpose == "opening" and len(entry) < 0.9 * len(self._chat))
        if is_aside and self._asides < _MOST_ASIDES:
            self._asides += 1
            self._tree.use(self._chat)
        else:
            self._chat, self._asides = entry.tokens, 0
        unwritten = self._unsaved if self._tree.size > self.limit else []
        at_risk = [(old, self._tree.find(old.tokens)) for old in unwritten if not old.held]
        self._tree.evict(self.limit)  # even below the limit, as it also bounds the number of arrays
        for old, whole in at_risk:
            if len(self._tree.find(old.tokens)) < len(whole):
                old.held = whole
        self._bound_unsaved()

    def _queue(self, new: _Unsaved) -> None:
        def is_outdated(old: _Unsaved) -> bool:
            is_prefix = common_length(old.tokens, new.tokens) == len(old.tokens)
            return is_prefix and not (old.held and not new.held)

        self._unsaved = [*(old for old in self._unsaved[-_MOST_UNSAVED:] if not is_outdated(old)), new]
        self._bound_unsaved()

    def _bound_unsaved(self) -> None:
        held = [unsaved for unsaved in self._unsaved if unsaved.held]
        while len(held) > 1 and self.size - self._tree.size > _MOST_HELD_BYTES:
            log.info("%d tokens left the cache before they could be written to disk.", len(held[0].tokens))
            self._unsaved.remove(held.pop(0))

    def _resumable(self, entry: CacheEntry) -> CacheEntry:
        return entry.prefix(max(entry.snapshots, default=0)) if self._needs_snapshots else entry


def _size(entry: CacheEntry) -> int:
    """The least that resuming at its end takes."""
    end = entry.snapshots.get(len(entry))
    return entry.attention_size + (end.size if end else 0)
