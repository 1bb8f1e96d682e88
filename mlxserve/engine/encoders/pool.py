"""The encoders that are loaded, and their queue. Jobs take turns by pass, and a pass runs a layer at a time.

Encoders live in the memory that chat models and their requests leave, ahead of the prompt cache. So they
never evict a chat model, and give way when a chat request needs their memory.
"""

import logging
import time
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from mlxserve.engine.commands import EncoderResult, LoadedModel
from mlxserve.engine.device import Device, EncoderRunner
from mlxserve.engine.encode import EncoderRequest, Job, plan_pass
from mlxserve.errors import MlxserveError, RequestError, as_request_error
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.system.host import format_bytes

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Encoder:
    checkpoint: Checkpoint
    runner: EncoderRunner
    is_resident: bool = False
    """Its weights have been given memory."""


@dataclass(eq=False)
class _Pass:
    model: str
    counts: dict[Job, int]
    """How many texts each job has in it, in the order of the rows."""
    memory_bytes: int
    slices: Generator[None, None, np.ndarray]


class EncoderPool:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._encoders: dict[str, _Encoder] = {}
        """The least recently used encoder comes first."""
        self._released: set[str] = set()
        self.jobs: dict[str, Job] = {}
        """The job whose turn it is comes first."""
        self._pass: _Pass | None = None
        self._results: list[EncoderResult] = []

    def loaded(self) -> dict[str, LoadedModel]:
        return {
            name: LoadedModel(encoder.checkpoint, encoder.runner.sizes.weight_bytes)
            for name, encoder in self._encoders.items()
            if encoder.is_resident
        }

    @property
    def held_bytes(self) -> int:
        weights = sum(each.runner.sizes.weight_bytes for each in self._encoders.values() if each.is_resident)
        return weights + (self._pass.memory_bytes if self._pass else 0)

    @property
    def is_in_a_pass(self) -> bool:
        return self._pass is not None

    def add(self, request: EncoderRequest) -> None:
        self.jobs[request.id] = Job(request)
        self._released.discard(request.model_name)

    def cancel(self, request_id: str) -> None:
        self.jobs.pop(request_id, None)
        if self._pass and not any(job.request.id in self.jobs for job in self._pass.counts):
            self._pass = None

    def release(self, name: str | None) -> None:
        known = {*self._encoders, *(job.request.model_name for job in self.jobs.values())}
        self._released |= known if name is None else known & {name}

    def take_results(self) -> list[EncoderResult]:
        results, self._results = self._results, []
        return results

    def shrink(self, room: int) -> None:
        """Unload the least recently used until the rest are within `room`. Their jobs keep their places."""
        for name in list(self._encoders):
            if self.held_bytes > max(0, room):
                self._unload(name)

    def unload_released(self) -> bool:
        """Unload the released encoders that have no jobs left. False if there were none."""
        if not self._released:
            return False
        due = self._released - {job.request.model_name for job in self.jobs.values()}
        self._released -= due
        for name in due:
            self._unload(name)
        return bool(due)

    def begin_pass(self, room: int, room_when_quiet: int) -> bool:
        """Begin a pass for the first job that fits. False if all must wait for chat requests to free memory.

        `room` is the memory that is free now, and `room_when_quiet` what would be with no chat request
        running.
        """
        for job in list(self.jobs.values()):
            try:
                runner = self._open(job).runner
                needed = runner.sizes.weight_bytes + runner.sizes.pass_bytes(job.width, job.width)
                if needed > room_when_quiet:
                    raise _too_large(job, needed, room_when_quiet)
            except Exception as error:
                self._fail(job, error)
                return True
            if needed <= room:
                self._begin(job, room)
                return True
        return False

    def advance_pass(self) -> None:
        running = self._pass
        assert running
        try:
            next(running.slices)
        except StopIteration as end:
            self._pass = None
            self._record(running, end.value)
        except Exception as error:
            self._unload(running.model)  # it may be half loaded
            for job in running.counts:
                job.runs_alone = True  # any job of a shared pass may be the cause
                if len(running.counts) == 1:
                    self._fail(job, error)

    def _open(self, job: Job) -> _Encoder:
        model, name = job.request.model, job.request.model_name
        known = self._encoders.get(name)
        if not known or not (known.is_resident or known.checkpoint is model.spec.checkpoint):
            self._encoders[name] = _Encoder(model.spec.checkpoint, self._device.open_encoder(model))
        return self._encoders[name]

    def _begin(self, first: Job, room: int) -> None:
        name = first.request.model_name
        encoder = self._encoders[name] = self._encoders.pop(name)
        encoder.is_resident = True
        row_bytes = encoder.runner.sizes.pass_bytes(first.width, first.width)
        self.shrink(room - row_bytes)  # this encoder would be unloaded last, and is known to fit alone
        shares = plan_pass(first, list(self.jobs.values()), (room - self.held_bytes) // max(1, row_bytes))
        texts = [text for share in shares.values() for text in share]
        counts = {job: len(share) for job, share in shares.items()}
        self._pass = _Pass(name, counts, len(texts) * row_bytes, encoder.runner.encode(texts))
        self.jobs[first.request.id] = self.jobs.pop(first.request.id)
        for job in counts:
            job.started_at = job.started_at or time.monotonic()

    def _record(self, finished: _Pass, values: np.ndarray) -> None:
        for job, count in finished.counts.items():
            own, values = values[:count], values[count:]
            if not np.isfinite(own).all():
                advice = 'Try dtype = "float32" in its section of the config file.'
                self._fail(job, MlxserveError(f"{finished.model} gave numbers that are not finite. {advice}"))
                continue
            job.record(own)
            if not job.pending:
                self._end(job, np.array([job.values[number] for number in sorted(job.values)], np.float32))

    def _fail(self, job: Job, error: Exception) -> None:
        if not isinstance(error, MlxserveError):
            log.error("%s failed", job.request.id, exc_info=error)
        self._end(job, as_request_error(error.with_traceback(None)))

    def _end(self, job: Job, outcome: np.ndarray | RequestError) -> None:
        if self.jobs.pop(job.request.id, None):
            self._results.append(EncoderResult(job.request.id, outcome, job.started_at))

    def _unload(self, name: str) -> None:
        if self._pass and self._pass.model == name:
            self._pass = None
        was_resident = name in self._encoders and self._encoders.pop(name).is_resident
        if was_resident:
            self._device.reclaim_encoder()
            log.info("Unloaded %s", name)


def _too_large(job: Job, needed: int, room: int) -> RequestError:
    return RequestError(
        f"{job.request.model_name} needs {format_bytes(needed)} of memory for a text of {job.width} tokens, "
        f"and the loaded chat models leave {format_bytes(max(0, room))}. Send shorter texts, or free a model "
        "with `mlxserve unload`.",
        code="insufficient_memory",
    )
