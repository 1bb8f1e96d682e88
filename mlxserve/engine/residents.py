"""Whatever holds memory: language models, their vision towers and encoders. The ledger decides for all."""

import contextlib
import logging
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto
from typing import Generic, TypeVar

from mlxserve.core.events import Done, Failed
from mlxserve.engine.commands import Request
from mlxserve.engine.device import Device, EncoderRunner, Runner
from mlxserve.engine.encode import EncoderModel, EncoderQueue, EncoderRequest, Job
from mlxserve.engine.generate.request import GenerationRequest, LanguageModel, output_processor_for
from mlxserve.engine.generate.scheduler import Scheduler, SchedulerOutput
from mlxserve.engine.generate.sequence import Sequence, Status
from mlxserve.engine.generate.step import Abilities
from mlxserve.engine.reservations import fit_alone
from mlxserve.errors import EngineFailure, as_request_error
from mlxserve.models.spec import OpenModel

log = logging.getLogger(__name__)

M = TypeVar("M", bound=OpenModel)
Outputs = list[tuple[str, SchedulerOutput | Done]]

_NOTABLY_SHORT_REPLY = 8192


class Residency(Enum):
    ON_DISK = auto()
    LOADING = auto()
    LOADED = auto()


class Resident(ABC):
    residency = Residency.ON_DISK

    @property
    @abstractmethod
    def held_bytes(self) -> int: ...

    @abstractmethod
    def unload_slice(self) -> None:
        """Do a little of the unloading. It still serves until that is done, so one can simply stop."""


class ModelResident(Resident, Generic[M]):
    """One model with one set of files, and the requests for it."""

    def __init__(self, model: M, device: Device, all_weight_bytes: Callable[[], int]) -> None:
        self.model = model
        self.is_released = False
        """It is to be unloaded as soon as it has no requests."""
        self._device, self._all_weight_bytes = device, all_weight_bytes

    @property
    def abilities(self) -> Abilities:
        return Abilities()

    @property
    @abstractmethod
    def weight_bytes(self) -> int: ...

    @property
    @abstractmethod
    def has_requests(self) -> bool: ...

    @abstractmethod
    def add(self, request: Request, arrival: int) -> None:
        """Queue a request. Raises if it could never fit."""

    @abstractmethod
    def cancel(self, request_id: str) -> None:
        """Does nothing if the request is not this model's."""

    @abstractmethod
    def take_outputs(self) -> Outputs: ...

    def _reclaim(self) -> None:
        if self.residency is Residency.LOADED:
            log.info("Unloaded %s", self.model.name)
        self.residency = Residency.ON_DISK
        self._device.reclaim(self.model, self._all_weight_bytes())


class LanguageResident(ModelResident[LanguageModel]):
    def __init__(self, model: LanguageModel, device: Device, all_weight_bytes: Callable[[], int]) -> None:
        """Raises if the model cannot be opened."""
        super().__init__(model, device, all_weight_bytes)
        self._runner: Runner | None = None
        self.sizes = self.runner.sizes
        self.scheduler = Scheduler(model.settings)
        self.tower = TowerResident(self)
        self.load_requests: dict[str, int] = {}
        """The arrival of each request that only waits for it to load."""
        self._outputs: Outputs = []

    @property
    def runner(self) -> Runner:
        """The model is opened again if it was unloaded with requests in its queue."""
        if not self._runner:
            with self.model.files.reading():
                runner = self._device.open(self.model)
            self._runner = runner
        return self._runner

    @property
    def held_bytes(self) -> int:
        return 0 if self.residency is Residency.ON_DISK else self.sizes.weight_bytes

    @property
    def weight_bytes(self) -> int:
        return self.held_bytes + self.tower.held_bytes

    @property
    def abilities(self) -> Abilities:
        return self.scheduler.abilities

    @property
    def is_idle(self) -> bool:
        return self.residency is Residency.LOADED and not self.scheduler.running

    @property
    def has_requests(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self.load_requests)

    def add(self, request: Request, arrival: int) -> None:
        if isinstance(request, GenerationRequest):
            fitted = fit_alone(request, self.sizes, self.model.settings, self._device.capacity)
            if fitted.max_tokens < min(request.max_tokens, _NOTABLY_SHORT_REPLY):
                log.info("%s: memory has room for %d tokens of reply.", request.id, fitted.max_tokens)
            self.enqueue(fitted, arrival)
        elif self.residency is Residency.LOADED:
            self._outputs.append((request.id, Done()))
        else:
            self.load_requests[request.id] = arrival

    def enqueue(self, request: GenerationRequest, arrival: int) -> Sequence:
        output = output_processor_for(request, self.model.vocabulary, self.model.tool_format)
        runner, pictures = self._runner, request.pictures
        are_cached = bool(pictures and runner and runner.cached_length(request) >= pictures[-1].end)
        return self.scheduler.add(request, output, arrival, has_cached_pictures=are_cached)

    def cancel(self, request_id: str) -> None:
        if sequence := self.scheduler.find(request_id):
            self.scheduler.cancel(sequence)
        elif self.load_requests.pop(request_id, None) is not None:
            self._outputs.append((request_id, Done()))

    def take_outputs(self) -> Outputs:
        outputs, self._outputs = self._outputs, []
        return [*outputs, *self.scheduler.take_outputs()]

    def start_restored(self) -> None:
        """Start the sequences that the prompt cache has finished restoring."""
        for request_id, hit in self._runner.take_restored().items() if self._runner else ():
            sequence = self.scheduler.find(request_id)
            if not sequence or sequence.status is not Status.RESTORING:
                continue
            if isinstance(hit, Exception):
                self.scheduler.fail(sequence, hit)
            else:
                self.scheduler.start(sequence, hit)

    def load_slice(self) -> None:
        try:
            if self.residency is Residency.ON_DISK:
                self.sizes, self.residency = self.runner.sizes, Residency.LOADING
                self.make_room()
                return  # so that the prompt cache can shrink first
            with self.model.files.reading():
                abilities = self.runner.load_slice()
        except EngineFailure:
            raise
        except Exception as error:
            self._fail_waiting(error.with_traceback(None))
        else:
            if abilities:
                self.scheduler.abilities, self.residency = abilities, Residency.LOADED
                self._end_load_requests(Done())

    def unload_slice(self) -> None:
        if not self._device.cache.save_slice(self.model.key):
            self._drop()

    def make_room(self) -> None:
        self._device.make_room_for(self.model, self._all_weight_bytes())

    def _fail_waiting(self, error: Exception) -> None:
        for sequence in list(self.scheduler.waiting.values()):
            self.scheduler.fail(sequence, error)
        self._end_load_requests(Failed(as_request_error(error)))
        if self.residency is not Residency.ON_DISK:
            self._drop()

    def _end_load_requests(self, outcome: Done | Failed) -> None:
        self._outputs += [(request_id, outcome) for request_id in self.load_requests]
        self.load_requests = {}

    def _drop(self) -> None:
        self._runner, self.tower.residency = None, Residency.ON_DISK
        self._reclaim()


class TowerResident(Resident):
    """Its weights are read in the steps that encode its first picture."""

    def __init__(self, owner: LanguageResident) -> None:
        self._owner = weakref.proxy(owner)  # a cycle would keep an unused model until the next collection

    @property
    def held_bytes(self) -> int:
        return 0 if self.residency is Residency.ON_DISK else int(self._owner.sizes.tower.weight_bytes)

    def admit(self) -> None:
        if self.residency is Residency.ON_DISK:
            self.residency = Residency.LOADED
            self._owner.make_room()

    def unload_slice(self) -> None:
        self._owner.runner.drop_tower()
        self.residency = Residency.ON_DISK
        self._owner.make_room()


class EncoderResident(ModelResident[EncoderModel]):
    """Its weights are read in its first pass. If it is unloaded, its jobs keep their places."""

    def __init__(self, model: EncoderModel, device: Device, all_weight_bytes: Callable[[], int]) -> None:
        super().__init__(model, device, all_weight_bytes)
        self.queue = EncoderQueue(model.name)
        self._runner: EncoderRunner | None = None

    @property
    def runner(self) -> EncoderRunner:
        if not self._runner:
            with self.model.files.reading():
                runner = self._device.open_encoder(self.model)
            self._runner = runner
        return self._runner

    @property
    def held_bytes(self) -> int:
        return self.weight_bytes + self.queue.pass_bytes

    @property
    def weight_bytes(self) -> int:
        return 0 if self.residency is Residency.ON_DISK else self.runner.sizes.weight_bytes

    @property
    def has_requests(self) -> bool:
        return bool(self.queue.jobs)

    @property
    def is_in_a_pass(self) -> bool:
        return self.queue.is_in_a_pass

    def add(self, request: Request, arrival: int) -> None:
        self.queue.add(request if isinstance(request, EncoderRequest) else EncoderRequest(request.id, ()))

    def cancel(self, request_id: str) -> None:
        self.queue.cancel(request_id)

    def take_outputs(self) -> Outputs:
        return list(self.queue.take_results())

    def first_job_within(self, room: int, room_when_quiet: int) -> tuple[Job, int] | None:
        """The first job that fits `room`, and the memory that it needs. Jobs that never could fit fail."""
        for job in list(self.queue.jobs.values()):
            try:
                sizes = self.runner.sizes
                needed = sizes.weight_bytes + sizes.pass_bytes(job.width, job.width)
                self.queue.check_fit(job, needed, room_when_quiet)
            except Exception as error:
                self.queue.fail(job, error)
            else:
                if needed <= room:
                    return job, needed
        return None

    def begin_pass(self, job: Job, room: int) -> None:
        """`room` is for the weights too."""
        if self.residency is Residency.ON_DISK:
            self.residency = Residency.LOADING
        sizes = self.runner.sizes
        self.queue.begin_pass(
            job, self.runner.encode, sizes.pass_bytes(job.width, job.width), room - sizes.weight_bytes
        )

    def advance_pass(self) -> None:
        is_loading = self.residency is Residency.LOADING
        try:
            with self.model.files.reading() if is_loading else contextlib.nullcontext():
                values = self.queue.advance_pass()
        except Exception as error:
            self.queue.fail_pass(error)
            self.unload_slice()  # it may be half loaded
        else:
            if values is not None:
                self.residency = Residency.LOADED
                self.queue.end_pass(values)

    def unload_slice(self) -> None:
        self.queue.abandon_pass()
        self._runner = None
        self._reclaim()
