"""An encoder's queue and its passes. Jobs take turns by pass, and a pass runs a layer at a time."""

import logging
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mlxserve.core.events import Done, Failed
from mlxserve.errors import MlxserveError, RequestError, as_request_error, cancelled
from mlxserve.models.encoders.spec import EncoderSpec
from mlxserve.models.spec import OpenModel
from mlxserve.system.host import format_bytes

log = logging.getLogger(__name__)

MAX_TOKENS_IN_A_PASS = 2048
"""This includes padding. A longer text has a pass to itself."""
_FREE_PADDING = 16
_PADDING_SHARE = 4


class TokenizedText(NamedTuple):
    tokens: np.ndarray
    types: np.ndarray
    """The token type ids, by which a BERT tells the query from the document."""


Encode = Callable[[list[TokenizedText]], Generator[None, None, np.ndarray]]


@dataclass(frozen=True, eq=False)
class EncoderModel(OpenModel):
    encoder: EncoderSpec
    verdict_tokens: tuple[int, int] | None = None
    """The tokens for "yes" and "no", if this is a reranker that is a language model."""


@dataclass(frozen=True, eq=False)
class EncoderRequest:
    id: str
    texts: tuple[TokenizedText, ...]
    """With no texts, the model is only loaded."""

    @property
    def num_tokens(self) -> int:
        return sum(len(text.tokens) for text in self.texts)


@dataclass(eq=False)
class Job:
    request: EncoderRequest
    pending: list[int] = field(init=False)
    """The numbers of the texts that have no value yet, the longest first."""
    values: dict[int, np.ndarray] = field(default_factory=dict)
    started_at: float | None = None
    runs_alone: bool = False

    def __post_init__(self) -> None:
        self.pending = sorted(range(len(self.request.texts)), key=self.length_of, reverse=True)

    def length_of(self, number: int) -> int:
        return len(self.request.texts[number].tokens)

    @property
    def width(self) -> int:
        """The length of its longest pending text, which sets the width of its next pass."""
        return self.length_of(self.pending[0]) if self.pending else 0

    def record(self, values: np.ndarray) -> None:
        """Keep the values of its first pending texts."""
        self.values.update(zip(self.pending[: len(values)], values, strict=True))
        del self.pending[: len(values)]


def plan_pass(first: Job, queue: list[Job], max_rows: int) -> dict[Job, list[TokenizedText]]:
    """The longest text of `first`, and as many others as fit that would need little padding beside it."""
    width = first.width
    shortest = width - max(_FREE_PADDING, width // _PADDING_SHARE)
    rows_left = max(1, min(max_rows, MAX_TOKENS_IN_A_PASS // max(1, width)))
    shares: dict[Job, list[TokenizedText]] = {first: []}
    for job in [first, *(other for other in queue if _may_join(other, first))]:
        numbers = [number for number in job.pending[:rows_left] if job.length_of(number) >= shortest]
        if numbers:
            shares[job] = [job.request.texts[number] for number in numbers]
            rows_left -= len(numbers)
    return shares


def _may_join(job: Job, first: Job) -> bool:
    if job is first or job.runs_alone or first.runs_alone:
        return False
    return job.width <= first.width


@dataclass(eq=False)
class _Pass:
    counts: dict[Job, int]
    """How many texts each job has in it, in the order of the rows."""
    memory_bytes: int
    slices: Generator[None, None, np.ndarray]


class EncoderQueue:
    def __init__(self, model_name: str) -> None:
        self.jobs: dict[str, Job] = {}
        """The job whose turn it is comes first."""
        self._model_name = model_name
        self._pass: _Pass | None = None
        self._results: list[tuple[str, Done | Failed]] = []

    @property
    def is_in_a_pass(self) -> bool:
        return self._pass is not None

    @property
    def pass_bytes(self) -> int:
        return self._pass.memory_bytes if self._pass else 0

    def add(self, request: EncoderRequest) -> None:
        self.jobs[request.id] = Job(request)

    def cancel(self, request_id: str) -> None:
        if job := self.jobs.get(request_id):
            self.fail(job, cancelled())
        if self._pass and not any(job.request.id in self.jobs for job in self._pass.counts):
            self.abandon_pass()

    def take_results(self) -> list[tuple[str, Done | Failed]]:
        results, self._results = self._results, []
        return results

    def check_fit(self, job: Job, needed: int, room: int) -> None:
        if needed > room:
            raise RequestError(
                f"{self._model_name} needs {format_bytes(needed)} of memory for a text of {job.width} "
                f"tokens, and the loaded chat models leave {format_bytes(max(0, room))}. Send shorter texts, "
                "or free a model with `mlxserve unload`.",
                code="insufficient_memory",
            )

    def begin_pass(self, first: Job, encode: Encode, row_bytes: int, room: int) -> None:
        shares = plan_pass(first, list(self.jobs.values()), room // max(1, row_bytes))
        texts = [text for share in shares.values() for text in share]
        self._pass = _Pass(
            {job: len(share) for job, share in shares.items()}, len(texts) * row_bytes, encode(texts)
        )
        self.jobs[first.request.id] = self.jobs.pop(first.request.id)
        for job in shares:
            job.started_at = job.started_at or time.monotonic()

    def advance_pass(self) -> np.ndarray | None:
        """The pass's values, once its last layer has run."""
        assert self._pass
        try:
            return next(self._pass.slices)
        except StopIteration as end:
            values: np.ndarray = end.value
            return values

    def end_pass(self, values: np.ndarray) -> None:
        for job, count in self.abandon_pass().items():
            own, values = values[:count], values[count:]
            if not np.isfinite(own).all():
                advice = 'Try dtype = "float32" in its section of the config file.'
                self.fail(
                    job, MlxserveError(f"{self._model_name} gave numbers that are not finite. {advice}")
                )
                continue
            job.record(own)
            if not job.pending:
                in_order = np.array([job.values[number] for number in sorted(job.values)], np.float32)
                self._end(job, Done(in_order, job.started_at))

    def fail_pass(self, error: Exception) -> None:
        """Any job of a shared pass may be the cause, so each is tried again alone."""
        jobs = self.abandon_pass()
        for job in jobs:
            job.runs_alone = True
            if len(jobs) == 1:
                self.fail(job, error)

    def abandon_pass(self) -> dict[Job, int]:
        abandoned, self._pass = self._pass, None
        return abandoned.counts if abandoned else {}

    def fail(self, job: Job, error: Exception) -> None:
        if not isinstance(error, MlxserveError):
            log.error("%s failed", job.request.id, exc_info=error)
        self._end(job, Failed(as_request_error(error.with_traceback(None))))

    def _end(self, job: Job, outcome: Done | Failed) -> None:
        if self.jobs.pop(job.request.id, None):
            self._results.append((job.request.id, outcome))
