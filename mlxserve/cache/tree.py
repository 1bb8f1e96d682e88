"""One model's memory tier: a radix tree of tokens, so that a shared prefix is held once.

- A node holds the attention entries of its own tokens, and perhaps a snapshot at its end.
- Stored arrays are compact and never written to, so their sizes are the memory that they really hold.
- A node ranks at least as high as its snapshot and its children, so the lowest node is a leaf.
"""

import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mlxserve.cache.entry import CacheEntry, Snapshot, Span, compact
from mlxserve.cache.footprint import BLOCK
from mlxserve.cache.measure import Measure
from mlxserve.cache.policy import Conversation, thinned_out
from mlxserve.cache.prefix import common_length


@dataclass(eq=False)
class Node:
    parent: "Node | None"
    tokens: np.ndarray
    span: Span
    rank: float
    snapshot: Snapshot | None = None
    snapshot_rank: float = 0
    conversation: Conversation | None = None
    """The conversation that ends at this node, if any."""
    children: dict[int, "Node"] = field(default_factory=dict)


class Part(NamedTuple):
    """What can be dropped by itself: a node's snapshot, or the node."""

    node: Node
    is_snapshot: bool
    size: int
    num_arrays: int

    @property
    def rank(self) -> float:
        return self.node.snapshot_rank if self.is_snapshot else self.node.rank

    @property
    def order(self) -> tuple[float, int, bool]:
        return self.rank, -self.node.span.end, not self.is_snapshot


class PrefixTree:
    def __init__(self) -> None:
        self._root = Node(None, np.zeros(0, np.int32), Span(0, 0, {}), rank=0)
        self._parts: dict[Node, list[Part]] = {}
        self.measure = Measure()
        self.size = 0
        self.num_arrays = 0

    def clear(self) -> None:
        for node in list(self._parts):
            self._uncount(node)
            node.span, node.snapshot = Span(0, 0, {}), None  # nodes form cycles, which are freed only later
        self._root.children.clear()

    def parts(self) -> Iterator[Part]:
        return itertools.chain.from_iterable(self._parts.values())

    def path(self, tokens: np.ndarray) -> tuple[list[Node], int]:
        """The nodes that hold some of `tokens`, and how many of them they hold."""
        path, node, shared = [], self._root, 0
        while shared == node.span.end < len(tokens) and (child := node.children.get(int(tokens[shared]))):
            shared += common_length(child.tokens, tokens[shared:])
            path.append(node := child)
        return path, shared

    def find(self, tokens: np.ndarray) -> CacheEntry:
        """All that is stored of `tokens`."""
        path, shared = self.path(tokens)
        return _entry_of(path, tokens).prefix(shared)

    def entry_ending_at(self, last: Node) -> CacheEntry:
        path = [last]
        while (parent := path[-1].parent) and parent is not self._root:
            path.append(parent)
        path.reverse()
        return _entry_of(path, np.concatenate([node.tokens for node in path]))

    def conversation_ends(self, top: Node | None = None) -> Iterator[Node]:
        """The nodes at or below `top` at which a conversation ends."""
        pending = [top or self._root]
        while pending:
            node = pending.pop()
            pending += node.children.values()
            if node.conversation:
                yield node

    def use(self, tokens: np.ndarray, resume_points: Container[int], rank: float, spare_rank: float) -> None:
        """Raise the stored prefix of `tokens` to `rank`. If it ends within a node, that node is split."""
        path, shared = self.path(tokens)
        if path and shared < path[-1].span.end:
            path[-1] = self._split(path[-1], shared)
        for node in path:
            node.rank = max(node.rank, rank)
            is_spare = node.span.end not in resume_points
            node.snapshot_rank = min(spare_rank, node.rank) if is_spare else max(node.snapshot_rank, rank)

    def supersede(self, tokens: np.ndarray) -> None:
        """Forget the conversations that `tokens` continues. What they stored is now the longer one's."""
        path, shared = self.path(tokens)
        for node in path:
            if node.span.end <= shared:
                node.conversation = None

    def insert(self, entry: CacheEntry, conversation: Conversation, rank: float, spare_rank: float) -> None:
        self.use(entry.tokens, conversation.resume_points, rank, spare_rank)
        path, shared = self.path(entry.tokens)
        ends = {shared, *range(0, len(entry), BLOCK), *entry.snapshots, len(entry)}
        for start, end in itertools.pairwise(sorted(end for end in ends if end >= shared)):
            parent = path[-1] if path else self._root
            node = Node(parent, entry.tokens[start:end].copy(), _compacted(entry.span(start, end)), rank)
            parent.children[int(node.tokens[0])] = node
            path.append(node)
            self._account(node)
        for position, snapshot in entry.snapshots.items():
            node = self._node_ending_at(path, position)
            if not node.snapshot:
                node.snapshot = snapshot
                node.snapshot_rank = rank if position in conversation.resume_points else min(spare_rank, rank)
                self._account(node)
        self.supersede(entry.tokens)
        path[-1].conversation = conversation
        self._thin(path, conversation.resume_points)

    def drop(self, part: Part) -> None:
        node = part.node
        node.conversation = None
        if part.is_snapshot:
            node.snapshot = None
            self._account(node)
        else:
            assert node.parent and not node.children
            del node.parent.children[int(node.tokens[0])]
            self._uncount(node)
            node.span, node.snapshot = Span(0, 0, {}), None  # an eviction's list may still hold the node

    def _node_ending_at(self, path: list[Node], position: int) -> Node:
        """If `position` is within a node, that is split, and its new head joins `path`."""
        index = next(index for index, node in enumerate(path) if node.span.end >= position)
        if path[index].span.end > position:
            path.insert(index, self._split(path[index], position))
        return path[index]

    def _split(self, node: Node, position: int) -> Node:
        """Put a new node above `node`, with its tokens up to `position`."""
        assert node.parent
        span, length = node.span, position - node.span.start
        head = Node(node.parent, node.tokens[:length], _compacted(span.cut(0, position)), node.rank)
        node.span, node.tokens = _compacted(span.cut(position, span.end)), node.tokens[length:]
        node.parent.children[int(head.tokens[0])] = head
        head.children[int(node.tokens[0])], node.parent = node, head
        self._account(node)
        self._account(head)
        return head

    def _thin(self, path: list[Node], resume_points: Container[int]) -> None:
        by_end = {node.span.end: node for node in path}
        sizes = {node.span.end: self._parts[node][1].size for node in path if node.snapshot}
        for end in thinned_out(sizes, sum(self._parts[node][0].size for node in path), resume_points):
            by_end[end].snapshot = None
            self._account(by_end[end])

    def _account(self, node: Node) -> None:
        """Count a new or changed node. Its parts are the node itself, and then its snapshot if it has one."""
        size, num_arrays = self.measure.span(node.span)
        parts = [Part(node, False, size, num_arrays + 1)]
        if node.snapshot:
            parts.append(Part(node, True, *self.measure.snapshot(node.snapshot, node.span.end)))
        self._uncount(node)
        self._parts[node] = parts
        self.size += sum(part.size for part in parts)
        self.num_arrays += sum(part.num_arrays for part in parts)

    def _uncount(self, node: Node) -> None:
        for part in self._parts.pop(node, ()):
            self.size -= part.size
            self.num_arrays -= part.num_arrays


def _entry_of(path: list[Node], tokens: np.ndarray) -> CacheEntry:
    snapshots = {node.span.end: node.snapshot for node in path if node.snapshot}
    return CacheEntry(tokens, [node.span for node in path], snapshots)


def _compacted(span: Span) -> Span:
    return Span(span.start, span.end, compact(span.arrays))
