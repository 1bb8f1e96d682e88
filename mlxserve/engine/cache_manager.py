"""Keeps the prompt cache within what the memory budget leaves it, and runs its transfers."""

from collections.abc import Iterator

import numpy as np

from mlxserve.engine import budget
from mlxserve.engine.budget import PooledModel
from mlxserve.engine.device import Device, Runner
from mlxserve.engine.encoders.pool import EncoderPool
from mlxserve.engine.generate.scheduler import Scheduler
from mlxserve.engine.generate.sequence import Sequence, Status


class CacheManager:
    def __init__(
        self,
        device: Device,
        models: dict[str, PooledModel],
        runners: dict[str, Runner],
        encoders: EncoderPool,
    ) -> None:
        """`models`, `runners` and `encoders` are the pool's own objects, so its changes show here."""
        self._device, self._cache = device, device.cache
        self._models, self._runners, self._encoders = models, runners, encoders

    @property
    def cached_bytes(self) -> int:
        """The memory of the prompt cache, and of finished requests that are still being stored."""
        return self._cache.size + self._cache.held_bytes

    def free_bytes(self) -> int:
        return self._unreserved_bytes() - self.cached_bytes

    def room(self, wanting: Sequence | None = None) -> int:
        """The memory that the prompt cache may use, now or once `wanting` has its reservation."""
        for_prefill = 0 if wanting else budget.prefill_bytes(list(self._models.values()))
        return self._unreserved_bytes(wanting) - for_prefill

    def shrink(self, wanting: Sequence | None = None) -> None:
        """Begin to evict whatever is past `room`, unless a transfer is under way."""
        if not self._cache.is_busy:
            self._cache.shrink(max(0, self.room(wanting)))

    def advance(self) -> bool:
        """Run a slice of the transfers, and start what they restored. False if there are none."""
        if not self._cache.is_busy:
            return False
        self._cache.advance(self.room(), self._awaited)
        for name, runner in self._runners.items():
            _start_restored(self._models[name].scheduler, runner)
        self.shrink()  # a prompt that has started may want room for its chunks
        return True

    def _awaited(self) -> Iterator[tuple[str, np.ndarray]]:
        """The model and cache keys of each request that is yet to be restored, the oldest first."""
        unrestored = [(s, model) for model in self._models.values() for s in model.scheduler.unrestored]
        for sequence, model in sorted(unrestored, key=lambda pair: pair[0].arrival):
            yield model.name, np.array(sequence.request.keys(sequence.tokens[:-1]), np.int32)

    def _unreserved_bytes(self, wanting: Sequence | None = None) -> int:
        unreserved = budget.unreserved_bytes(list(self._models.values()), self._device.capacity, wanting)
        return unreserved - self._encoders.held_bytes


def _start_restored(scheduler: Scheduler, runner: Runner) -> None:
    for request_id, hit in runner.take_restored().items():
        sequence = scheduler.find(request_id)
        if not sequence or sequence.status is not Status.RESTORING:
            continue
        if isinstance(hit, Exception):
            scheduler.fail(sequence, hit)
        else:
            scheduler.start(sequence, hit)
