"""One model's share of the prompt cache: reading a conversation from both tiers, and writing one to disk."""

import logging
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace

import numpy as np

from mlxserve.cache.adapters import Arrays, empty_entries
from mlxserve.cache.arrays import eval_sync
from mlxserve.cache.disk import DiskTier, UnreadableFile
from mlxserve.cache.entry import CacheEntry, Snapshot, Span
from mlxserve.cache.policy import SHORTEST_ON_DISK, Conversation
from mlxserve.cache.tree import Node, PrefixTree
from mlxserve.errors import first_line

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hit:
    length: int
    shared: int
    """How many tokens match the nearest entry. Without a snapshot there, `length` is less."""
    buffers: Arrays
    """The full-attention layers' entries, in arrays of their own with room to grow."""
    snapshot: Snapshot | None


class ModelCache:
    def __init__(self, name: str, limit: int | None, needs_snapshots: bool, disk: DiskTier | None) -> None:
        self.name = name
        self.limit = limit
        """None means the default, which depends on the machine's memory."""
        self.needs_snapshots = needs_snapshots
        self.tree = PrefixTree()
        self.disk = disk

    def resumable(self, entry: CacheEntry) -> CacheEntry:
        return entry.prefix(max(entry.snapshots, default=0)) if self.needs_snapshots else entry

    def reach(self, tokens: np.ndarray) -> int:
        """How many tokens `read` would give, if every file can be read."""
        stored = self.tree.find(tokens)
        return max(
            len(self.resumable(stored)), self.disk.reach(tokens, len(stored), set()) if self.disk else 0
        )

    def read(self, tokens: np.ndarray, capacity: int) -> Generator[None, None, Hit]:
        """The longest stored prefix of `tokens`, in buffers for `capacity` tokens. It pauses after each file.

        What memory has comes from there, and only the rest from disk.
        """
        stored = self.tree.find(tokens)
        in_memory = self.resumable(stored)
        unreadable: set[str] = set()
        while self.disk and (end := self.disk.reach(tokens, len(stored), unreadable)) > len(in_memory):
            try:
                snapshot = self.disk.read_snapshot(tokens[:end]) if self.needs_snapshots else None
                buffers = stored.prefix(end).buffers(capacity)
                for span in self.disk.read_spans(tokens[:end], len(stored)):
                    _fill(buffers, span, capacity)
                    del span  # or it would still be in memory while the next is read
                    yield
                return Hit(end, max(end, len(stored)), buffers, snapshot)
            except UnreadableFile as error:
                unreadable.add(error.name)
                buffers = {}
        snapshot = in_memory.snapshots.get(len(in_memory))
        return Hit(len(in_memory), len(stored), in_memory.buffers(capacity), snapshot)

    def save(self, entry: CacheEntry, conversation: Conversation) -> Generator[None, None, bool]:
        """Write a conversation with all the snapshots that memory has of it. True if all of it fits."""
        try:
            return (yield from self._save(entry, conversation))
        except Exception as error:
            self._warn(error)
            return False

    def save_ending_at(self, node: Node) -> Iterator[None]:
        if self.disk and node.conversation:
            yield from self.save(self.tree.entry_ending_at(node), node.conversation)

    def save_all(self, *, recheck: bool) -> Iterator[None]:
        """Write the conversations, the most valuable first. If this is abandoned, the next call carries on.

        `recheck` includes those that were saved before, since the disk may have lost them since.
        """
        if not self.disk:
            return
        try:
            for node in sorted(self.tree.conversation_ends(), key=lambda node: -node.rank):
                if node.conversation and (recheck or not node.conversation.is_saved):
                    yield from self._save(self.tree.entry_ending_at(node), node.conversation)
            yield from self.disk.save_turns()
        except Exception as error:
            self._warn(error)

    def _save(self, entry: CacheEntry, conversation: Conversation) -> Generator[None, None, bool]:
        is_whole = False
        if self.disk and conversation.is_for_disk and len(entry) >= SHORTEST_ON_DISK:
            entry = replace(entry, snapshots=self.tree.find(entry.tokens).snapshots | entry.snapshots)
            is_whole = yield from self.disk.save(entry, conversation)
        conversation.is_saved = True
        return is_whole

    def _warn(self, error: Exception) -> None:
        assert self.disk
        log.warning("Cannot write the disk cache in %s: %s.", self.disk.folder.root, first_line(error))


def _fill(buffers: Arrays, span: Span, capacity: int) -> None:
    for key, entries in span.arrays.items():
        if key not in buffers:
            buffers[key] = empty_entries(entries, capacity)
        buffers[key][:, :, span.start : span.end] = entries
    eval_sync(buffers)
