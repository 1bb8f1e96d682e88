"""Stores one model's sequences in the prompt cache, and restores them. The cache does both in slices."""

import logging
from collections.abc import Generator, Iterator, Sequence

import numpy as np

from mlxserve.cache.disk import DiskTier
from mlxserve.cache.entry import CacheEntry, fill_state
from mlxserve.cache.index import DiskIndex
from mlxserve.cache.measure import Measure
from mlxserve.cache.model_cache import Hit, ModelCache
from mlxserve.cache.prompt_cache import PromptCache
from mlxserve.engine.generate.request import GenerationRequest, LanguageModel
from mlxserve.engine.generate.step import CacheHit, Restore
from mlxserve.engine.sizes import ModelSizes
from mlxserve.errors import first_line
from mlxserve.runner import memory
from mlxserve.runner.drafters.drafting import Drafting
from mlxserve.runner.model import Model
from mlxserve.runner.sampling import Sampler
from mlxserve.runner.sequence_state import SequenceState
from mlxserve.runner.sizing import sizes_of

log = logging.getLogger(__name__)


class Transfers:
    def __init__(
        self,
        model: Model,
        drafting: Drafting | None,
        spec: LanguageModel,
        cache: PromptCache,
        disk_index: DiskIndex,
        states: dict[str, SequenceState],
    ) -> None:
        """A restored state is added to `states`."""
        self._model, self._drafting, self._cache, self._states = model, drafting, cache, states
        self.sizes = sizes_of(model, drafting)
        example, folder, disk = model.example_state, spec.cache_folder, None
        if folder and example.is_opaque:
            log.warning(
                "Going without the disk cache. %s has a kind of cache that cannot be stored.", spec.name
            )
        elif folder:
            prefix = drafting.prefix if drafting else None
            disk = DiskTier(disk_index, folder, model.number_format, example.needs_snapshots, prefix)
        self.model_cache = ModelCache(spec.key, spec.settings.cache_size, example.needs_snapshots, disk)
        self._restoring: dict[str, Generator[None, None, None]] = {}
        self._restored: dict[str, CacheHit | Exception] = {}

    def store(self, state: SequenceState, length: int, *, is_freed: bool) -> None:
        snapshots = {at: snapshot for at, snapshot in state.snapshots.items() if at <= length}
        entry = CacheEntry.of(state.context, state.request.keys(state.tokens[:length]), snapshots)
        points = [*state.request.snapshot_points, state.resumed_at]
        storing = self._cache.store(
            self.model_cache,
            entry,
            points,
            is_prewarm=state.request.is_prewarm,
            is_autocomplete=state.request.is_autocomplete,
        )
        measure = self.model_cache.tree.measure
        held_bytes = measure.context(state.context, len(state.tokens)) + measure.snapshots(state.snapshots)
        self._cache.enqueue(self._guarded(storing, state.request.id), held_bytes if is_freed else 0)

    def restore(self, restore: Restore) -> None:
        restoring = self._restoring[restore.request.id] = self._restore(restore)
        self._cache.enqueue(restoring)

    def take_restored(self) -> dict[str, CacheHit | Exception]:
        restored, self._restored = self._restored, {}
        return restored

    def abandon(self, sequence_id: str) -> None:
        self._restored.pop(sequence_id, None)
        if restoring := self._restoring.pop(sequence_id, None):
            restoring.close()

    def cached_length(self, request: GenerationRequest) -> int:
        return self.model_cache.reach(_restorable_keys(request, request.prompt))

    def is_worth_prewarming(self, request: GenerationRequest, room: int) -> bool:
        keys = _restorable_keys(request, request.prompt)
        _, shared = self.model_cache.tree.path(keys)
        if shared == len(keys):
            return False
        context, snapshot = self.sizes.context, self.sizes.snapshot
        size = context.of(len(keys)) - context.of(shared) + snapshot.of(shared)
        return self._cache.would_keep(self.model_cache, keys, size, room)

    def adopt(self, sizes: ModelSizes, measure: Measure, *, needs_snapshots: bool) -> None:
        """Count as the other ranks of a cluster do, so that all evict alike."""
        self.sizes = sizes
        self.model_cache.needs_snapshots, self.model_cache.tree.measure = needs_snapshots, measure

    def recover(self, error: Exception) -> None:
        if isinstance(error, MemoryError | RuntimeError):  # MLX has no class of its own for a lack of memory
            self._cache.shrink(self._cache.size // 2)
        memory.check_device()

    def recover_from_store(self, sequence_id: str, error: Exception) -> None:
        """A failed store costs only a later prefill, so it fails no request."""
        log.warning("Cannot keep %s in the prompt cache: %s", sequence_id, first_line(error))
        self.recover(error)

    def _guarded(self, storing: Iterator[None], sequence_id: str) -> Iterator[None]:
        try:
            yield from storing
        except Exception as error:
            self.recover_from_store(sequence_id, error)

    def _restore(self, restore: Restore) -> Generator[None, None, None]:
        request = restore.request
        try:
            sampler = Sampler(request.sampling, len(request.prompt))
            hit = yield from self.model_cache.read(
                _restorable_keys(request, restore.tokens), restore.reserved
            )
            tokens = list(restore.tokens[: hit.length])
            state = SequenceState(request, sampler, self._model.new_state(), tokens, resumed_at=hit.length)
            self._fill(state, hit, restore.reserved)
            if hit.snapshot and hit.length in request.snapshot_points:
                state.snapshots[hit.length] = hit.snapshot
            self._states[request.id] = state
            self._restored[request.id] = CacheHit(hit.length, hit.shared)
        except Exception as error:
            self._restored[request.id] = error
            self.recover(error)
        finally:
            self._restoring.pop(request.id, None)

    def _fill(self, state: SequenceState, hit: Hit, capacity: int) -> None:
        state.drafter = self._drafting.attach(state.context) if self._drafting else None
        if hit.length:
            fill_state(state.context, hit.length, hit.buffers, hit.snapshot)
        else:
            state.context.reserve(self._model.example_state, capacity)
        if state.drafter and self._drafting:
            state.drafter.resume(self._drafting.example, hit.length, capacity)


def _restorable_keys(request: GenerationRequest, tokens: Sequence[int]) -> np.ndarray:
    """The last token is always computed, since its logits begin the reply."""
    return np.array(request.keys(tokens[:-1]), np.int32)
