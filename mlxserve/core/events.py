"""What happens to a request: Started, any number of deltas and Progress, then Finished or Failed."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from mlxserve.core.request import Message
from mlxserve.errors import RequestError

EndedBy = Literal["model", "budget", "reserve", "time", "loop", "sure", "client", "shutdown"]
FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True)
class TokenLogprob:
    piece: bytes
    text: str
    logprob: float | None
    """None for a token that was forced."""
    alternatives: tuple["TokenLogprob", ...] = ()


@dataclass(frozen=True)
class ThinkingReport:
    budget: int | None
    tokens: int
    ended_by: EndedBy | None


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    shared_tokens: int
    """How many leading tokens the prompt shares with the closest entry in the prompt cache."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Started:
    prompt_tokens: int
    cached_tokens: int


@dataclass(slots=True)
class Progress:
    """Sent with the first token, and whenever a field changes. Even a thought that shows no text sends it."""

    is_thinking: bool
    thinking: ThinkingReport


@dataclass(slots=True)
class ReasoningDelta:
    text: str


@dataclass(slots=True)
class AnswerDelta:
    text: str
    logprobs: tuple[TokenLogprob, ...] = ()


@dataclass(frozen=True)
class CallStarted:
    id: str
    name: str


@dataclass(slots=True)
class ArgumentsDelta:
    """More of the last call's JSON. The pieces of a malformed or cut call may not add up to an object."""

    text: str


@dataclass(frozen=True)
class Finished:
    reason: FinishReason
    stop_sequence: str | None
    message: Message
    """The whole reply, which is all its deltas joined."""
    usage: Usage
    thinking: ThinkingReport
    timings: dict[str, float]
    tokens: tuple[int, ...]
    """What was generated, without the stop token. Empty if `message` leaves some of it out."""


@dataclass(frozen=True)
class Failed:
    error: RequestError


@dataclass(frozen=True, eq=False)
class Done:
    """The end of a request that generates nothing: it loaded a model, or an encoder read its texts."""

    values: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    """A row for each text, in their given order."""
    started_at: float | None = None
    """When the first pass began, by `time.monotonic`."""


Delta = ReasoningDelta | AnswerDelta | CallStarted | ArgumentsDelta
Event = Started | Delta | Finished | Failed
