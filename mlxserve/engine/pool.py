"""The models that are loaded or waited for, each with its scheduler and its runner."""

import itertools
import logging
from collections.abc import Iterator

from mlxserve.engine import admission, budget
from mlxserve.engine.budget import PooledModel, Residency
from mlxserve.engine.cache_manager import CacheManager
from mlxserve.engine.commands import EngineStatus, LoadedModel
from mlxserve.engine.device import Device, Runner
from mlxserve.engine.encoders.pool import EncoderPool
from mlxserve.engine.generate.request import GenerationRequest, LanguageModel, output_processor_for
from mlxserve.engine.generate.scheduler import Scheduler, SchedulerOutput
from mlxserve.engine.generate.sequence import Sequence, Status

log = logging.getLogger(__name__)

_NOTABLY_SHORT_REPLY = 8192


class ModelPool:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._cache = device.cache
        self.models: dict[str, PooledModel] = {}
        """The least recently used model comes first."""
        self.runners: dict[str, Runner] = {}
        self.encoders = EncoderPool(device)
        self.cache_manager = CacheManager(device, self.models, self.runners, self.encoders)
        self._specs: dict[str, LanguageModel] = {}
        self._arrivals = itertools.count()
        self._has_ever_loaded = False

    def status(self) -> EngineStatus:
        loaded = {
            model.name: LoadedModel(self._specs[model.name].checkpoint, model.weight_bytes)
            for model in self.loaded()
        }
        loaded |= self.encoders.loaded()
        return EngineStatus(loaded, self._device.active_bytes, self._cache.size, self._device.capacity)

    def loaded(self) -> list[PooledModel]:
        return [model for model in self.models.values() if model.residency is Residency.LOADED]

    def sequences(self) -> Iterator[tuple[Scheduler, Sequence]]:
        for model in list(self.models.values()):
            for sequence in [*model.scheduler.running.values(), *model.scheduler.waiting.values()]:
                yield model.scheduler, sequence

    def find(self, request_id: str) -> tuple[Scheduler, Sequence] | None:
        for model in self.models.values():
            if sequence := model.scheduler.find(request_id):
                return model.scheduler, sequence
        return None

    def start_with(self, spec: LanguageModel) -> None:
        """Begin to load the first model, before any request."""
        self._begin_loading(self._open(spec))

    def add(self, request: GenerationRequest, spec: LanguageModel) -> None:
        """Queue a request. Raises if it could never fit, or if its model cannot be opened."""
        model = self.models.get(spec.name) or self._open(spec)
        model.is_released = False
        fitted = budget.fit_alone(model, request, self._device.capacity)
        if fitted.max_tokens < min(request.max_tokens, _NOTABLY_SHORT_REPLY):
            log.info("%s: memory has room for %d tokens of reply.", request.id, fitted.max_tokens)
        self._enqueue(fitted, spec)

    def prewarm(self, request: GenerationRequest, spec: LanguageModel) -> None:
        """Queue a prewarm only if its model is loaded, and it would evict nothing that is worth more."""
        model = self.models.get(spec.name)
        if not model or model.residency is not Residency.LOADED or model.is_released:
            return
        sequence = self._enqueue(request, spec)
        if not self.runners[model.name].is_worth_prewarming(request, self.cache_manager.room(sequence)):
            model.scheduler.cancel(sequence)

    def release(self, name: str | None) -> None:
        """Mark a model to be unloaded once it is idle. None means every chat model."""
        for model in self.models.values():
            if name in (None, model.name):
                model.is_released = True
        if name:
            self.encoders.release(name)

    def take_outputs(self) -> list[tuple[str, SchedulerOutput]]:
        """Collect the schedulers' outputs, and forget each unloaded model that has no waiting request."""
        outputs = []
        for model in list(self.models.values()):
            outputs += model.scheduler.take_outputs()
            if model.residency is Residency.ON_DISK and not model.scheduler.waiting:
                del self.models[model.name], self._specs[model.name]
                self.runners.pop(model.name, None)
        return outputs

    def allot_memory(self) -> None:
        """Carry out admission's actions, up to the first that has to wait for `move_memory`."""
        while action := self._next_action():
            scheduler, sequence = action.model.scheduler, action.sequence
            # Admission waits for finished contexts to be stored, because storing them takes memory.
            if action.kind == "admit" and not self._cache.held_bytes:
                scheduler.admit(sequence)
                self._mark_used(action.model)
                if sequence.needs_tower and not action.model.has_tower:
                    self._allot_tower(action.model, is_wanted=True)
            elif action.kind == "drop_tower":
                self.runners[action.model.name].drop_tower()
                self._allot_tower(action.model, is_wanted=False)
            elif action.kind == "extend":
                scheduler.extend(sequence)
            elif action.kind == "park":
                log.info("Memory is short, so %s waits for an older request.", sequence.id)
                scheduler.park(sequence)
            else:
                return

    def move_memory(self) -> bool:
        """Run a slice of the cache's transfers, or else of loading or unloading. False if none is due."""
        action = self._next_action()
        if action and action.kind == "evict":
            self.encoders.shrink(self._unreserved_bytes(action.sequence))
            self.cache_manager.shrink(action.sequence)
            self.cache_manager.advance()
            return True
        return self.cache_manager.advance() or self._move_weights(action)

    def _move_weights(self, action: admission.Action | None) -> bool:
        models = self.models.values()
        if action and action.kind == "unload":
            self.unload_slice(action.model)
        elif action and action.kind == "load":
            self._load_slice(action.model)
        elif loading := next((model for model in models if model.residency is Residency.LOADING), None):
            self._load_slice(loading)
        elif released := next(filter(_is_due_to_unload, models), None):
            self.unload_slice(released)
        else:
            return self.encoders.unload_released()
        return True

    def encode_slice(self) -> bool:
        """A slice of an encoder's work. False if there is none, or if it must wait for memory."""
        if not self.encoders.jobs:
            return False
        if self.encoders.is_in_a_pass:
            if self._cache.is_busy and self.cache_manager.free_bytes() < 0:  # the cache is still making room
                return False
            self.encoders.advance_pass()
            return True
        # An encoder may not take memory that is being freed for a chat request, or the two would evict each
        # other for ever.
        action = self._next_action()
        wanting = action.sequence if action and action.kind in ("evict", "load", "admit", "extend") else None
        has_begun = self.encoders.begin_pass(
            self._unreserved_bytes(wanting), budget.room_beside(self._device.capacity, self._weight_bytes)
        )
        if has_begun:
            self.cache_manager.shrink()
        return has_begun

    def clear_cache(self) -> bool:
        """False if it must wait, because a request that has ended is still to be stored."""
        if self._cache.is_busy or any(each.status is Status.FINISHED for _, each in self.sequences()):
            return False
        self._cache.clear()
        for model in self.loaded():
            if model.has_tower and model.is_idle:  # it keeps the features of recent pictures
                self.runners[model.name].drop_tower()
                self._allot_tower(model, is_wanted=False)
        return True

    def save_slice(self) -> bool:
        return self._cache.save_slice()

    def unload_slice(self, model: PooledModel) -> None:
        """Save a little of the model's cache, or drop the model once all is saved.

        The model still serves until then, so an unload that is no longer wanted can simply stop.
        """
        if not (self.cache_manager.advance() or self._cache.save_slice(model.name)):
            self._drop_runner(model)
            log.info("Unloaded %s", model.name)

    def _enqueue(self, request: GenerationRequest, spec: LanguageModel) -> Sequence:
        output = output_processor_for(request, spec.vocabulary, spec.tool_format)
        runner, pictures = self.runners.get(spec.name), request.pictures
        are_cached = bool(pictures and runner and runner.cached_length(request) >= pictures[-1].end)
        scheduler = self.models[spec.name].scheduler
        return scheduler.add(request, output, next(self._arrivals), has_cached_pictures=are_cached)

    def _load_slice(self, model: PooledModel) -> None:
        try:
            if model.residency is Residency.ON_DISK:
                self._begin_loading(model)
            abilities = self.runners[model.name].load_slice()
        except Exception as error:
            if not self._has_ever_loaded:
                raise
            for sequence in list(model.scheduler.waiting.values()):
                model.scheduler.fail(sequence, error.with_traceback(None))
            self._drop_runner(model)
            return
        if abilities:
            model.scheduler.abilities, model.residency = abilities, Residency.LOADED
            self._mark_used(model)
            self._has_ever_loaded = True

    def _next_action(self) -> admission.Action | None:
        models = list(self.models.values())
        if not admission.next_claim(models):  # most steps end here, without adding up the memory
            return None
        evictable = self.cache_manager.cached_bytes + self.encoders.held_bytes
        return admission.next_action(models, self._device.capacity, evictable)

    def _unreserved_bytes(self, wanting: Sequence | None) -> int:
        return budget.unreserved_bytes(list(self.models.values()), self._device.capacity, wanting)

    def _allot_tower(self, model: PooledModel, *, is_wanted: bool) -> None:
        model.has_tower = is_wanted
        self._device.make_room_for(self._specs[model.name], self._weight_bytes)
        self.cache_manager.shrink()

    def _mark_used(self, model: PooledModel) -> None:
        self.models[model.name] = self.models.pop(model.name)

    def _open(self, spec: LanguageModel) -> PooledModel:
        runner = self.runners[spec.name] = self._device.open(spec)
        scheduler = Scheduler(spec.settings)
        model = self.models[spec.name] = PooledModel(spec.name, runner.sizes, scheduler)
        self._specs[spec.name] = spec
        return model

    def _begin_loading(self, model: PooledModel) -> None:
        spec = self._specs[model.name]
        if model.name not in self.runners:  # it was unloaded with requests in its queue
            self.runners[model.name] = self._device.open(spec)
        model.residency = Residency.LOADING
        self._device.make_room_for(spec, self._weight_bytes)
        self.cache_manager.shrink()  # the cache's default size depends on the loaded weights

    def _drop_runner(self, model: PooledModel) -> None:
        model.residency, model.has_tower = Residency.ON_DISK, False
        self.runners.pop(model.name, None)
        self._device.reclaim(self._specs[model.name], self._weight_bytes)
        self.cache_manager.shrink()  # this model may have had the largest cache limit

    @property
    def _weight_bytes(self) -> int:
        return sum(model.weight_bytes for model in self.models.values())


def _is_due_to_unload(model: PooledModel) -> bool:
    return model.is_released and model.is_idle and not model.scheduler.waiting
