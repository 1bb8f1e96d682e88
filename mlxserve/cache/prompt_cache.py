"""The prompt cache of all models: what memory keeps, and what goes to disk before it is dropped.

Storing, restoring and evicting may wait for the disk, so each is a transfer: a generator that pauses after
each file. Transfers run one at a time and in order, in slices between the models' steps. So a turn always
finds what the last one stored.
"""

import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from mlxserve.cache.entry import CacheEntry
from mlxserve.cache.eviction import Excess, Victim, choose_victims
from mlxserve.cache.model_cache import ModelCache
from mlxserve.cache.policy import IN_MEMORY, KEYSTROKE_TOKENS, READ_SPEEDUP, SPARE_ODDS, Conversation
from mlxserve.cache.tree import Node
from mlxserve.system.host import format_bytes

log = logging.getLogger(__name__)

SLICE_SECONDS = 0.05
_MOST_ARRAYS = 200_000  # Metal allows 499,000 buffers in all
_KEYSTROKE_TICK = 1e-6  # a keystroke outranks the one before it, but does not age the conversations

Awaited = Callable[[], Iterable[tuple[str, np.ndarray]]]
"""Gives the model and the tokens of each request that is yet to be restored, the next one first."""


@dataclass(frozen=True)
class _Transfer:
    slices: Iterator[None]
    held_bytes: int


class PromptCache:
    def __init__(self) -> None:
        self.default_limit = 0
        self.is_sliced = True
        """If False, `advance` reads no clock and finishes every transfer."""
        self.models: dict[str, ModelCache] = {}
        self._transfers: deque[_Transfer] = deque()
        # The saves to disk that are under way, by the key of a model that is unloading, or None for all
        # models. A save keeps arrays in memory, so it is dropped when a transfer begins.
        self._saving: dict[str | None, Iterator[None]] = {}
        self._num_requests = 0.0
        self._room = 0
        self._awaited: Awaited = list

    @property
    def size(self) -> int:
        return sum(cache.tree.size for cache in self.models.values())

    @property
    def held_bytes(self) -> int:
        """The memory of finished requests' contexts, which are held until they are stored."""
        return sum(transfer.held_bytes for transfer in self._transfers)

    @property
    def is_busy(self) -> bool:
        return bool(self._transfers)

    def add_model(self, cache: ModelCache) -> None:
        self.models[cache.name] = cache

    def remove_model(self, name: str) -> None:
        self.models.pop(name, None)
        self._saving.clear()

    def clear(self) -> None:
        """Forget all that memory holds. No transfer may be under way."""
        self._saving.clear()
        for cache in self.models.values():
            cache.tree.clear()

    def enqueue(self, slices: Iterator[None], held_bytes: int = 0) -> None:
        self._transfers.append(_Transfer(slices, held_bytes))
        self._saving.clear()

    def shrink(self, room: int) -> None:
        """Begin to evict, if the cache takes more than `room` or than its own limits."""
        if self.size and self._excess(room):
            self.enqueue(self._shrink(max(0, room)))

    def advance(self, room: int, awaited: Awaited) -> bool:
        """Run a slice of the transfers, within `room` bytes of memory. False if there are none."""
        if not self._transfers:
            return False
        self._room, self._awaited = room, awaited
        deadline = time.perf_counter() + SLICE_SECONDS
        while self._transfers:
            if is_exhausted(self._transfers[0].slices):
                self._transfers.popleft()
            if self.is_sliced and time.perf_counter() >= deadline:
                break
        return True

    def save_slice(self, unloading: str | None = None) -> bool:
        """Write a file for any model, or for the one that is unloading. False once there is nothing left."""
        if unloading not in self._saving:
            caches = [cache for cache in self.models.values() if unloading in (None, cache.name)]
            files = (file for cache in caches for file in cache.save_all(recheck=unloading is not None))
            self._saving = {unloading: files}
        if is_exhausted(self._saving[unloading]):
            self._saving.clear()
        return bool(self._saving)

    def would_keep(self, cache: ModelCache, tokens: np.ndarray, size: int, room: int) -> bool:
        """Whether a prewarmed entry that adds `size` would find a place in memory."""
        rank = self._prewarm_rank(cache, tokens)
        return choose_victims(self._excess(room, cache, size), [(cache, tokens)], below=rank) is not None

    def store(
        self,
        cache: ModelCache,
        entry: CacheEntry,
        resume_points: Iterable[int],
        *,
        is_prewarm: bool = False,
        is_autocomplete: bool = False,
    ) -> Iterator[None]:
        """A transfer that keeps `entry` in memory if it outranks enough of what is there, or else on disk."""
        if not len(entry := cache.resumable(entry)):
            return
        conversation = Conversation(
            frozenset([*resume_points, len(entry)]), time.time_ns(), is_for_disk=not is_autocomplete
        )
        if is_autocomplete:
            self._num_requests += _KEYSTROKE_TICK
            rank = IN_MEMORY.rank(self._num_requests, KEYSTROKE_TOKENS)
        else:
            self._num_requests += not is_prewarm
            rank = self._prewarm_rank(cache, entry.tokens) if is_prewarm else self._rank(cache, entry)
        if (yield from self._insert(cache, entry, conversation, rank)):
            return
        if is_on_disk := (yield from cache.save(entry, conversation)):
            cache.tree.supersede(entry.tokens)
        # It may yet fit in memory with only its last snapshot.
        last_snapshot = {end: snapshot for end, snapshot in entry.snapshots.items() if end == len(entry)}
        smaller = replace(entry, snapshots=last_snapshot)
        if not (yield from self._insert(cache, smaller, conversation, rank)):
            size = format_bytes(cache.tree.measure.entry(smaller))
            fate = "They are on disk" if is_on_disk else "Nor does the disk cache take them"
            log.info("No room for %d tokens (%s) in memory. %s.", len(entry), size, fate)

    def _rank(self, cache: ModelCache, entry: CacheEntry, odds: int = 1) -> float:
        speedup = READ_SPEEDUP if cache.disk and cache.disk.can_hold(entry) else 1
        return IN_MEMORY.rank(self._num_requests, len(entry) / speedup / odds)

    def _prewarm_rank(self, cache: ModelCache, tokens: np.ndarray) -> float:
        """A prewarm is ranked by the tokens that it adds, since losing it would cost only those."""
        return IN_MEMORY.rank(self._num_requests, len(tokens) - cache.tree.path(tokens)[1])

    def _insert(
        self, cache: ModelCache, entry: CacheEntry, conversation: Conversation, rank: float
    ) -> Generator[None, None, bool]:
        spare_rank = self._rank(cache, entry, SPARE_ODDS)
        cache.tree.use(entry.tokens, conversation.resume_points, rank, spare_rank)
        while True:  # evicting pauses, and the room may be gone afterwards, so look again
            added = cache.tree.measure.beyond(entry, cache.tree.find(entry.tokens))
            excess = self._excess(self._room - self.held_bytes, cache, added)
            victims = self._victims(excess, rank, conversation) if added else []
            if victims is None:
                return False
            if not victims:
                cache.tree.insert(entry, conversation, rank, spare_rank)
                return True
            yield from self._evict(victims)

    def _victims(self, excess: Excess, rank: float, newcomer: Conversation) -> list[Victim] | None:
        victims = choose_victims(excess, self._awaited_prompts(), below=rank)
        if victims is not None or newcomer.is_for_disk:
            return victims
        # A keystroke has no other place, so it may send to disk what outranks it.
        victims = choose_victims(excess, self._awaited_prompts(), below=sys.float_info.max) or []
        is_safe = victims and all(cache.disk or part.rank < rank for cache, part in victims)
        return victims if is_safe else None

    def _shrink(self, room: int) -> Iterator[None]:
        yield from self._evict(choose_victims(self._excess(room), self._awaited_prompts()) or [])

    def _evict(self, victims: list[Victim]) -> Iterator[None]:
        """Drop parts, after saving their conversations. Saved ones are checked, as the disk may lose them."""
        checked: set[Node] = set()
        for cache, part in victims:
            for end in list(cache.tree.conversation_ends(part.node)) if cache.disk else ():
                if end not in checked:
                    checked.add(end)
                    yield from cache.save_ending_at(end)
            cache.tree.drop(part)

    def _excess(self, room: int, receiver: ModelCache | None = None, added: int = 0) -> Excess:
        """A model's section may give it a limit of its own. The largest limit bounds them all."""
        caches = self.models.values()
        limits = {cache: self.default_limit if cache.limit is None else cache.limit for cache in caches}
        return Excess(
            self.size + added - min(room, max(limits.values(), default=0)),
            sum(cache.tree.num_arrays for cache in caches) - _MOST_ARRAYS,
            {cache: cache.tree.size + added * (cache is receiver) - limits[cache] for cache in caches},
        )

    def _awaited_prompts(self) -> Iterator[tuple[ModelCache, np.ndarray]]:
        for name, tokens in self._awaited():
            if name in self.models:
                yield self.models[name], tokens


_EXHAUSTED = object()


def is_exhausted(slices: Iterator[None]) -> bool:
    """Run the next slice. True if there was none left."""
    return next(slices, _EXHAUSTED) is _EXHAUSTED
