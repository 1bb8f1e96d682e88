"""Keeps the prompt cache within what the memory budget leaves it, and runs its transfers."""

from collections.abc import Iterator

import numpy as np

from mlxserve.engine import budget
from mlxserve.engine.budget import PooledModel
from mlxserve.engine.device import Device, Runner
from mlxserve.engine.encoders.pool import EncoderPool
from mlxserve.engine.sequence import Sequence, Status


class CacheManager:
    def __init__(
        self,
        device: Device,
        models: dict[str, PooledModel],
        runners: dict[str, Runner],
        encoders: EncoderPool,
    ) -> None:
        """All but `device` are the pool's own, and change as it does."""
        self._device, self._cache = device, device.cache
        self._models, self._runners, self._encoders = models, runners, encoders

    @property
    def cached_bytes(self) -> int:
        """All that no running request holds, and that is not weights."""
        return self._cache.size + self._cache.held_bytes

    def free_bytes(self) -> int:
        return self._unreserved_bytes() - self.cached_bytes

    def room(self, wanting: Sequence | None = None) -> int:
        """For the prompt cache, now or once `wanting` has its memory."""
        for_prefill = 0 if wanting else budget.prefill_bytes(list(self._models.values()))
        return self._unreserved_bytes(wanting) - for_prefill

    def shrink(self, wanting: Sequence | None = None) -> None:
        """Begin to evict whatever is past `room`, unless a transfer is under way."""
        if not self._cache.is_busy:
            self._cache.shrink(max(0, self.room(wanting)))

    def advance(self) -> bool:
        """A slice of the transfers. False if there are none."""
        if not self._cache.is_busy:
            return False
        self._cache.advance(self.room(), self._awaited)
        for name, runner in self._runners.items():
            scheduler = self._models[name].scheduler
            for request_id, hit in runner.take_restored().items():
                if not (sequence := scheduler.find(request_id)) or sequence.status is not Status.RESTORING:
                    continue
                if isinstance(hit, Exception):
                    scheduler.fail(sequence, hit)
                else:
                    scheduler.start(sequence, hit)
        self.shrink()  # a prompt that has started may want room for its chunks
        return True

    def _awaited(self) -> Iterator[tuple[str, np.ndarray]]:
        unrestored = [(s, model) for model in self._models.values() for s in model.scheduler.unrestored]
        for sequence, model in sorted(unrestored, key=lambda pair: pair[0].arrival):
            yield model.name, np.array(sequence.request.keys(sequence.tokens[:-1]), np.int32)

    def _unreserved_bytes(self, wanting: Sequence | None = None) -> int:
        unreserved = budget.unreserved_bytes(list(self._models.values()), self._device.capacity, wanting)
        return unreserved - self._encoders.held_bytes
