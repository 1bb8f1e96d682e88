"""The models that are loaded or waited for. The pool carries out what the ledger decides."""

import itertools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from mlxserve.engine.commands import EngineStatus, LoadedModel, Request
from mlxserve.engine.device import Device
from mlxserve.engine.encode import EncoderModel
from mlxserve.engine.generate.request import GenerationRequest
from mlxserve.engine.generate.scheduler import Scheduler
from mlxserve.engine.generate.sequence import Sequence, Status
from mlxserve.engine.memory import Claim, Ledger
from mlxserve.engine.residents import EncoderResident, LanguageResident, ModelResident, Outputs, Residency
from mlxserve.models.spec import OpenModel

log = logging.getLogger(__name__)


class ModelPool:
    def __init__(self, device: Device) -> None:
        self._device, self._cache = device, device.cache
        self.residents: dict[str, ModelResident[Any]] = {}
        """By their models' keys. The least recently used comes first."""
        self._arrivals = itertools.count()

    @property
    def models(self) -> list[LanguageResident]:
        return [each for each in self.residents.values() if isinstance(each, LanguageResident)]

    @property
    def ledger(self) -> Ledger:
        encoders = [each for each in self.residents.values() if isinstance(each, EncoderResident)]
        return Ledger(self.models, encoders, self._device.capacity, self._cache.size + self._cache.held_bytes)

    def status(self) -> EngineStatus:
        loaded = {
            each.model.name: LoadedModel(each.model, each.weight_bytes, each.abilities)
            for each in self.residents.values()
            if each.residency is Residency.LOADED
        }
        return EngineStatus(loaded, self._device.active_bytes, self._cache.size, self._device.capacity)

    def sequences(self) -> Iterator[Sequence]:
        for model in self.models:
            yield from [*model.scheduler.running.values(), *model.scheduler.waiting.values()]

    def find(self, request_id: str) -> tuple[Scheduler, Sequence] | None:
        for model in self.models:
            if sequence := model.scheduler.find(request_id):
                return model.scheduler, sequence
        return None

    def add(self, request: Request, model: OpenModel) -> None:
        """Queue a request. Raises if it could never fit, or if its model cannot be opened."""
        resident = self.residents.get(model.key) or self._open(model)
        self.release(model.name)  # the same model with older files is of no more use
        resident.model, resident.is_released = model, False
        resident.add(request, next(self._arrivals))

    def cancel(self, request_id: str) -> None:
        for resident in self.residents.values():
            resident.cancel(request_id)

    def prewarm(self, request: GenerationRequest, model: OpenModel) -> None:
        """Queue a prewarm only if its model is loaded, and it would evict nothing that is worth more."""
        resident = self.residents.get(model.key)
        if not isinstance(resident, LanguageResident) or not resident.is_idle or resident.is_released:
            return
        sequence = resident.enqueue(request, next(self._arrivals))
        room = self.ledger.room_for_cache(Claim(resident, sequence.arrival, sequence))
        if not resident.runner.is_worth_prewarming(request, room):
            resident.scheduler.cancel(sequence)

    def release(self, name: str) -> None:
        """Mark a model to be unloaded once it has no requests."""
        for resident in self.residents.values():
            resident.is_released |= resident.model.name == name

    def take_outputs(self) -> Outputs:
        """Collect the models' outputs, and forget each that is neither loaded nor waited for."""
        outputs = []
        for key, resident in list(self.residents.items()):
            outputs += resident.take_outputs()
            if resident.residency is Residency.ON_DISK and not resident.has_requests:
                del self.residents[key]
                if isinstance(resident, LanguageResident):
                    resident.model.matchers.close()
        return outputs

    def allot_memory(self) -> None:
        """Carry out the ledger's actions, up to the first that has to wait for `move_memory`."""
        while (action := self.ledger.next_action()) and (sequence := action.claim.sequence):
            model = action.claim.model
            # Admission waits for finished contexts to be stored, because storing them takes memory.
            if action.kind == "admit" and not self._cache.held_bytes:
                model.scheduler.admit(sequence)
                self._mark_used(model)
                if sequence.needs_tower:
                    model.tower.admit()
                    self.shrink_cache()
            elif action.kind == "extend":
                model.scheduler.extend(sequence)
            elif action.kind == "park":
                log.info("Memory is short, so %s waits for an older request.", sequence.id)
                model.scheduler.park(sequence)
            else:
                return

    def move_memory(self) -> bool:
        """Run a slice of the cache's transfers, or else of loading or unloading. False if none is due."""
        action = self.ledger.next_action()
        if action and action.kind == "evict":
            self.shrink_cache(action.claim)
            self.advance_cache()
            return True
        if self.advance_cache():
            return True
        if leaving := (action and action.victim) or next(
            filter(_is_due_to_unload, self.residents.values()), None
        ):
            leaving.unload_slice()
        elif loading := action.claim.model if action and action.kind == "load" else self._loading():
            loading.load_slice()
            self._mark_used(loading)
        else:
            return False
        self.shrink_cache()  # its default size depends on the loaded weights
        return True

    def encode_slice(self, encoder: EncoderResident) -> bool:
        """A slice of an encoder's work. False if there is none, or if it must wait for memory."""
        if not encoder.has_requests:
            return False
        ledger = self.ledger
        if encoder.is_in_a_pass:
            if self._cache.is_busy and ledger.free_bytes() < 0:  # the cache is still making room
                return False
            encoder.advance_pass()
            return True
        room, num_jobs = ledger.room_for_encoders(), len(encoder.queue.jobs)
        job, needed = encoder.first_job_within(room, ledger.room_for_encoders_when_quiet()) or (None, 0)
        if not job or (rivals := ledger.rivals_of(encoder, room - needed)) is None:
            return len(encoder.queue.jobs) < num_jobs
        for rival in rivals:
            rival.unload_slice()
        encoder.begin_pass(job, room - ledger.encoder_bytes + encoder.held_bytes)
        self._mark_used(encoder)
        self.shrink_cache()
        return True

    def shrink_cache(self, claim: Claim | None = None) -> None:
        """Begin to evict whatever the ledger has no room for, unless a transfer is under way."""
        if not self._cache.is_busy:
            self._cache.shrink(max(0, self.ledger.room_for_cache(claim)))

    def advance_cache(self) -> bool:
        """Run a slice of the cache's transfers, and start what they restored. False if there are none."""
        if not self._cache.is_busy:
            return False
        self._cache.advance(self.ledger.room_for_cache(), self._awaited)
        for model in self.models:
            model.start_restored()
        self.shrink_cache()  # a prompt that has started may want room for its chunks
        return True

    def clear_cache(self) -> bool:
        """False if it must wait, because a request that has ended is still to be stored."""
        if self._cache.is_busy or any(each.status is Status.FINISHED for each in self.sequences()):
            return False
        self._cache.clear()
        for model in self.models:
            if model.tower.held_bytes and model.is_idle:  # it keeps the features of recent pictures
                model.tower.unload_slice()
        return True

    def save_slice(self) -> bool:
        return self._cache.save_slice()

    def _open(self, model: OpenModel) -> ModelResident[Any]:
        kind: type[ModelResident[Any]] = (
            EncoderResident if isinstance(model, EncoderModel) else LanguageResident
        )
        resident = self.residents[model.key] = kind(model, self._device, lambda: self.ledger.weight_bytes)
        return resident

    def _loading(self) -> LanguageResident | None:
        return next((model for model in self.models if model.residency is Residency.LOADING), None)

    def _mark_used(self, resident: ModelResident[Any]) -> None:
        self.residents[resident.model.key] = self.residents.pop(resident.model.key)

    def _awaited(self) -> Iterator[tuple[str, np.ndarray]]:
        """The model and cache keys of each request that is yet to be restored, the oldest first."""
        unrestored = [(each, model) for model in self.models for each in model.scheduler.unrestored]
        for sequence, model in sorted(unrestored, key=lambda pair: pair[0].arrival):
            yield model.model.key, np.array(sequence.request.keys(sequence.tokens[:-1]), np.int32)


def _is_due_to_unload(resident: ModelResident[Any]) -> bool:
    return resident.is_released and resident.residency is not Residency.ON_DISK and not resident.has_requests
