"""What a drafter knows of one sequence."""

from typing import Any

import mlx.core as mx

from mlxserve.cache.adapters import AttentionAdapter, KeyValueAdapter
from mlxserve.cache.state import ModelState


class DrafterState(ModelState):
    def __init__(self, caches: list[Any], prefix: str) -> None:
        super().__init__(caches, prefix)
        self.length = 0
        """The number of tokens in its caches. Usually the target is a few ahead."""
        self.start = 0
        """Entries before this are blank: the prompt cache had those tokens only for the target."""
        self.last_hidden: mx.array | None = None
        self.has_failed = False
        self._backlog: list[tuple[int, mx.array]] = []

    def resume(self, example: "DrafterState", length: int, capacity: int) -> None:
        """Go on from what the prompt cache has filled in, which may be nothing, or have holes."""
        self.length = length
        if not length:
            self.reserve(example, capacity)
            return
        for adapter, like in zip(self.adapters, example.adapters, strict=True):
            if isinstance(adapter, KeyValueAdapter) and adapter.layer.empty():
                adapter.blank(like, length, capacity)
        if full := next((each for each in self.adapters if isinstance(each, AttentionAdapter)), None):
            keys, _ = full.read()
            is_known = keys[0, 0].any(axis=-1)
            # Attention starts after the last blank entry, whose key is all zeros.
            self.start = int(mx.where(is_known, 0, mx.arange(1, length + 1)).max())

    def blank(self, example: "DrafterState", length: int) -> None:
        for adapter, like in zip(self.adapters, example.adapters, strict=True):
            if isinstance(adapter, KeyValueAdapter):
                adapter.blank(like, length, length)
        self.length = self.start = length

    @property
    def num_held(self) -> int:
        """The number of hidden states that await `take_hidden`, including those of rejected drafts."""
        return sum(hidden.shape[1] for _, hidden in self._backlog)

    def note_pass(self, first_position: int, hidden: mx.array) -> None:
        """Keep a pass's hidden states until it is known how many of its tokens stay."""
        self._backlog.append((first_position, hidden))

    def take_hidden(self, end: int) -> mx.array:
        """Remove and return the kept hidden states of the tokens up to `end`.

        Each pass is cut where the next one starts, which drops the tokens that were rolled back.
        """
        backlog, self._backlog = self._backlog, []
        if not backlog:
            return mx.zeros((1, 0, 0))
        ends = [first for first, _ in backlog[1:]] + [end]
        kept = [hidden[:, : last - first] for (first, hidden), last in zip(backlog, ends, strict=True)]
        return mx.concatenate(kept, axis=1)
