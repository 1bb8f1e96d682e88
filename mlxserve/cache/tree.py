"""The memory tier: a radix tree of tokens, so that a shared prefix is held once.

- A node holds the attention entries of its own tokens, and perhaps a snapshot at its end.
- Stored arrays are compact and never written to, so their sizes are what they pin.
- A node is always more recently used than its children, so the oldest node is a leaf.
"""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from mlxserve.cache.entry import CacheEntry, Snapshot, Span, compact, size_of
from mlxserve.cache.prefix import common_length

_LONGEST_NODE = 1024  # bounds the copy that a split makes
_MOST_ARRAYS = 200_000  # Metal allows 499,000 buffers in all
_SNAPSHOTS_ALWAYS_KEPT = 8


@dataclass(eq=False)
class _Node:
    parent: "_Node | None"
    tokens: np.ndarray
    span: Span
    snapshot: Snapshot | None = None
    children: dict[int, "_Node"] = field(default_factory=dict)

    @property
    def snapshot_size(self) -> int:
        return self.snapshot.size if self.snapshot else 0


class PrefixTree:
    def __init__(self) -> None:
        self._root = _Node(None, np.zeros(0, np.int32), Span(0, 0, {}))
        self._by_age: dict[_Node, tuple[int, int]] = {}  # oldest first, with each node's bytes and arrays
        self.size = 0
        self._arrays = 0

    def use(self, tokens: np.ndarray) -> None:
        self._refresh(self._walk(tokens)[0])

    def find(self, tokens: np.ndarray) -> CacheEntry:
        """All that is stored of `tokens`."""
        path, shared = self._walk(tokens)
        snapshots = {node.span.end: node.snapshot for node in path if node.snapshot}
        return CacheEntry(tokens, [node.span for node in path], snapshots).prefix(shared)

    def insert(self, entry: CacheEntry, snapshot_points: Collection[int]) -> None:
        path, shared = self._walk(entry.tokens)
        if path and shared < min(path[-1].span.end, len(entry)):
            path[-1] = self._split(path[-1], shared)
        ends = {*range(shared, len(entry), _LONGEST_NODE), *entry.snapshots, len(entry)}
        for start, end in itertools.pairwise(sorted(end for end in ends if end >= shared)):
            parent = path[-1] if path else self._root
            node = _Node(parent, entry.tokens[start:end].copy(), _compacted(entry.span(start, end)))
            parent.children[int(node.tokens[0])] = node
            path.append(node)
            self._account(node)
        for position, snapshot in entry.snapshots.items():
            index = next(index for index, node in enumerate(path) if node.span.end >= position)
            if path[index].span.end > position:
                path.insert(index, self._split(path[index], position))
            path[index].snapshot = path[index].snapshot or snapshot
            self._account(path[index])
        self._thin(path, snapshot_points)
        self._refresh(path)

    def evict(self, limit: int) -> None:
        while self._by_age and (self.size > limit or self._arrays > _MOST_ARRAYS):
            node = next(iter(self._by_age))
            if older := self._earlier_snapshot(node):
                older.snapshot = None
                self._account(older)
                continue
            while node.children:  # only if an insert failed half way
                node = next(iter(node.children.values()))
            assert node.parent
            del node.parent.children[int(node.tokens[0])]
            size, arrays = self._by_age.pop(node)
            self.size, self._arrays = self.size - size, self._arrays - arrays

    def _earlier_snapshot(self, leaf: _Node) -> _Node | None:
        """A conversation's middle snapshots go before its end does: the end is what the next turn needs."""
        node = leaf.parent
        while leaf.snapshot and node and len(node.children) == 1:
            if node.snapshot:
                return node
            node = node.parent
        return None

    def _walk(self, tokens: np.ndarray) -> tuple[list[_Node], int]:
        path, node, shared = [], self._root, 0
        while shared == node.span.end < len(tokens) and (child := node.children.get(int(tokens[shared]))):
            shared += common_length(child.tokens, tokens[shared:])
            path.append(node := child)
        return path, shared

    def _split(self, node: _Node, position: int) -> _Node:
        """Put a new node above `node`, with its tokens up to `position`."""
        assert node.parent
        span, length = node.span, position - node.span.start
        head = _Node(node.parent, node.tokens[:length], _compacted(span.cut(0, position)))
        node.span, node.tokens = _compacted(span.cut(position, span.end)), node.tokens[length:]
        node.parent.children[int(head.tokens[0])] = head
        head.children[int(node.tokens[0])], node.parent = node, head
        self._account(node)
        self._account(head)
        return head

    def _thin(self, path: list[_Node], snapshot_points: Collection[int]) -> None:
        """Keep a long chat's snapshots from outweighing its attention: the older, the sparser."""
        attention = sum(size_of(node.span.arrays) for node in path)
        held = [node for node in path if node.snapshot]
        while len(held) > _SNAPSHOTS_ALWAYS_KEPT and sum(node.snapshot_size for node in held) > attention:
            ends = [node.span.end for node in held]
            gaps = {
                index: (ends[index + 1] - ends[index - 1]) / (ends[-1] - ends[index])
                for index in range(1, len(held) - 1)
                if ends[index] not in snapshot_points
            }
            dropped = held.pop(min(gaps, key=gaps.__getitem__))
            dropped.snapshot = None
            self._account(dropped)

    def _account(self, node: _Node) -> None:
        old_size, old_arrays = self._by_age.get(node, (0, 0))
        size = size_of(node.span.arrays) + node.snapshot_size
        arrays = len(node.span.arrays) + (len(node.snapshot.arrays) if node.snapshot else 0) + 1
        self._by_age[node] = size, arrays
        self.size, self._arrays = self.size + size - old_size, self._arrays + arrays - old_arrays

    def _refresh(self, path: list[_Node]) -> None:
        for node in reversed(path):
            self._by_age[node] = self._by_age.pop(node)


def _compacted(span: Span) -> Span:
    return Span(span.start, span.end, compact(span.arrays))
