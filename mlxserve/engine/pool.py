"""The models that are loaded or waited for, each with its scheduler and its runner."""

import itertools
import logging
from collections.abc import Iterator

from mlxserve.engine import admission
from mlxserve.engine.admission import PooledModel, Residency
from mlxserve.engine.commands import EngineStatus, LoadedModel
from mlxserve.engine.device import Device, Runner
from mlxserve.engine.request import GenerationRequest, ModelSpec, output_processor_for
from mlxserve.engine.scheduler import Scheduler, SchedulerOutput
from mlxserve.engine.sequence import Sequence

log = logging.getLogger(__name__)


class ModelPool:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.models: dict[str, PooledModel] = {}
        """The least recently used first."""
        self.runners: dict[str, Runner] = {}
        self._specs: dict[str, ModelSpec] = {}
        self._arrivals = itertools.count()
        self._has_ever_loaded = False

    def status(self) -> EngineStatus:
        loaded = {
            model.name: LoadedModel(self._specs[model.name].checkpoint, model.weight_bytes)
            for model in self.loaded()
        }
        cached = sum(self.runners[name].cache_bytes for name in loaded)
        return EngineStatus(loaded, self._device.active_bytes, cached, self._device.capacity)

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

    def start_with(self, spec: ModelSpec) -> None:
        """Begin to load the first model, before any request."""
        self._begin_loading(self._open(spec))

    def add(self, request: GenerationRequest, spec: ModelSpec) -> None:
        """Queue a request, or fail it at once if it could never fit. Raises if its model cannot be opened."""
        output = output_processor_for(request, spec.vocabulary, spec.tool_format)
        model = self.models.get(spec.name) or self._open(spec)
        sequence = model.scheduler.add(request, output, next(self._arrivals))
        try:
            admission.check_fit(model, sequence, self._device.capacity)
        except Exception as error:
            model.scheduler.fail(sequence, error)

    def take_outputs(self) -> list[tuple[str, SchedulerOutput]]:
        """A model on disk is forgotten once nobody waits for it and all is said."""
        outputs = []
        for model in list(self.models.values()):
            outputs += model.scheduler.take_outputs()
            if model.residency is Residency.ON_DISK and not model.scheduler.waiting:
                del self.models[model.name], self._specs[model.name]
                self.runners.pop(model.name, None)
        return outputs

    def admit(self) -> None:
        """Let in every request that has a place and memory."""
        while (action := self._next_action()) and action.kind == "admit":
            scheduler = action.model.scheduler
            assert scheduler.next_in_line
            scheduler.admit(scheduler.next_in_line)
            self._mark_used(action.model)
            self._shrink_caches()

    def move_weights(self) -> bool:
        """A slice of the loading or unloading that is needed next. False if none is."""
        action = self._next_action()
        loading = next(
            (model for model in self.models.values() if model.residency is Residency.LOADING), None
        )
        if action and action.kind == "unload":
            self.unload_slice(action.model)
        elif action and action.kind == "load":
            self._load_slice(action.model)
        elif loading:
            self._load_slice(loading)
        return bool(action or loading)

    def unload_slice(self, model: PooledModel) -> None:
        """Until its last slice the model still serves, so an unload that is no longer wanted just stops."""
        if not self.runners[model.name].save_slice():
            self._drop_runner(model)
            log.info("Unloaded %s", model.name)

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
        return admission.next_action(list(self.models.values()), self._device.capacity)

    def _mark_used(self, model: PooledModel) -> None:
        self.models[model.name] = self.models.pop(model.name)

    def _open(self, spec: ModelSpec) -> PooledModel:
        runner = self.runners[spec.name] = self._device.open(spec)
        scheduler = Scheduler(spec.settings, has_draft_model=spec.draft is not None)
        model = self.models[spec.name] = PooledModel(spec.name, runner.sizes, scheduler)
        self._specs[spec.name] = spec
        return model

    def _begin_loading(self, model: PooledModel) -> None:
        spec = self._specs[model.name]
        if model.name not in self.runners:  # it was unloaded with requests in its queue
            self.runners[model.name] = self._device.open(spec)
        model.residency = Residency.LOADING
        self._shrink_caches()
        self._device.make_room_for(spec, self._weight_bytes)

    def _drop_runner(self, model: PooledModel) -> None:
        model.residency = Residency.ON_DISK
        self.runners.pop(model.name, None)
        self._device.reclaim(self._specs[model.name], self._weight_bytes)

    def _shrink_caches(self) -> None:
        allowed = admission.spare_bytes(list(self.models.values()), self._device.capacity)
        for model in reversed(self.loaded()):
            self.runners[model.name].shrink_cache(max(0, allowed))
            allowed -= self.runners[model.name].cache_bytes

    @property
    def _weight_bytes(self) -> int:
        return sum(model.weight_bytes for model in self.models.values())
