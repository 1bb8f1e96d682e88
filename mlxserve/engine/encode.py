"""Texts that wait for an encoder, and which of them share its next pass. `plan_pass` changes nothing."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mlxserve.models.encoders.spec import EncoderSpec

MAX_TOKENS_IN_A_PASS = 2048
"""This includes padding. A longer text has a pass to itself."""
_FREE_PADDING = 16
_PADDING_SHARE = 4


class TokenizedText(NamedTuple):
    tokens: np.ndarray
    types: np.ndarray
    """The token type ids, by which a BERT tells the query from the document."""


@dataclass(frozen=True, eq=False)
class EncoderModel:
    """All that is known of an encoder without its weights. Its requests share one."""

    spec: EncoderSpec
    verdict_tokens: tuple[int, int] | None = None
    """The tokens for "yes" and "no", if this is a reranker that is a language model."""


@dataclass(frozen=True, eq=False)
class EncoderRequest:
    id: str
    model: EncoderModel
    texts: tuple[TokenizedText, ...]
    """With no texts, the model is only loaded."""

    @property
    def model_name(self) -> str:
        return self.model.spec.name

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
    return job.request.model_name == first.request.model_name and job.width <= first.width
