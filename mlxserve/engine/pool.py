"""The models that are in memory, and who gets the rest of it: evict, then queue, then refuse."""

import logging
from collections.abc import Callable, Iterator

import mlx.core as mx

from mlxserve.engine.commands import EngineStatus, LoadedModel, ModelSpec
from mlxserve.engine.scheduler import Scheduler
from mlxserve.engine.sequence import Sequence
from mlxserve.errors import RequestError
from mlxserve.runner import memory
from mlxserve.system import macos
from mlxserve.system.host import format_bytes

log = logging.getLogger(__name__)

_MOST_SHARE_FOR_SEVERAL_MODELS = 0.7


class ModelPool:
    def __init__(self, before_long_work: Callable[[], None]) -> None:
        self._before_long_work = before_long_work
        self.schedulers: dict[str, Scheduler] = {}  # the least recently used first
        self._next: Scheduler | None = None  # sized, and waiting for room

    def status(self) -> EngineStatus:
        loaded = {
            name: LoadedModel(s.model.checkpoint, s.weight_bytes) for name, s in self.schedulers.items()
        }
        cached = sum(scheduler.prefiller.cache.size for scheduler in self.schedulers.values())
        return EngineStatus(loaded, mx.get_active_memory(), cached, memory.capacity())

    def admit(self, row: Sequence) -> bool:
        """False leaves the row waiting for others to finish. Raises if waiting cannot help."""
        if row.job.is_prewarm and row.job.model.name not in self.schedulers:
            return True
        scheduler = self.load(row.job.model)
        if not (scheduler and scheduler.has_place() and self._make_room(scheduler, row)):
            return False
        scheduler.admit(row)
        return True

    def load(self, model: ModelSpec) -> Scheduler | None:
        """None while the models that must make way are still at work."""
        if model.name in self.schedulers:
            self.schedulers[model.name] = self.schedulers.pop(model.name)
            return self.schedulers[model.name]
        if not (self._next and self._next.model is model):
            self._next = Scheduler(model, self._before_long_work)
        scheduler, self._next = self._next, None
        scheduler.network.check_fit()
        allowed = memory.capacity() * _MOST_SHARE_FOR_SEVERAL_MODELS
        while self.schedulers and self._weight_bytes + scheduler.weight_bytes > allowed:
            if not self._unload_one(sparing=None):
                self._next = scheduler
                return None
        self._shrink_caches(memory.capacity() - self._weight_bytes - scheduler.weight_bytes)
        memory.cap_buffer_pool(streaming=model.settings.stream_experts)
        if model.settings.wired_memory:
            macos.wire(self._weight_bytes + scheduler.weight_bytes)
        scheduler.load()
        self.schedulers[model.name] = scheduler
        return scheduler

    def tick(self) -> None:
        for scheduler in self.schedulers.values():
            scheduler.tick()

    def unload_all(self) -> None:
        self._next = None
        while self._unload_one(sparing=None):
            pass

    def save(self) -> Iterator[None]:
        for scheduler in self.schedulers.values():
            yield from scheduler.prefiller.cache.save()

    @property
    def _weight_bytes(self) -> int:
        return sum(scheduler.weight_bytes for scheduler in self.schedulers.values())

    def _make_room(self, scheduler: Scheduler, row: Sequence) -> bool:
        def spare() -> int:
            others = sum(other.bytes_needed() for other in self.schedulers.values() if other is not scheduler)
            return memory.capacity() - self._weight_bytes - others - scheduler.bytes_needed(row)

        while spare() < 0 and self._unload_one(sparing=scheduler):
            pass
        if spare() >= 0:
            self._shrink_caches(spare())
            return True
        if any(other.rows for other in self.schedulers.values()):
            return False
        needed = scheduler.bytes_needed(row)
        raise RequestError(  # worded so that agents compact their history
            f"prompt is too long for this machine's memory: {len(row.tokens)} tokens need about "
            f"{format_bytes(needed)}, and the weights leave {format_bytes(max(0, needed + spare()))}.",
            code="insufficient_memory",
        )

    def _shrink_caches(self, allowed: int) -> None:
        for scheduler in reversed(self.schedulers.values()):
            scheduler.prefiller.cache.shrink(max(0, allowed))
            allowed -= scheduler.prefiller.cache.size

    def _unload_one(self, sparing: Scheduler | None) -> bool:
        name = next((name for name, s in self.schedulers.items() if s is not sparing and not s.rows), None)
        if name is None:
            return False
        for _ in self.schedulers[name].prefiller.cache.save():
            self._before_long_work()
        is_wired = self.schedulers.pop(name).model.settings.wired_memory
        memory.release(collect=True)
        if is_wired:
            macos.wire(self._weight_bytes)
        log.info("Unloaded %s", name)
        return True
