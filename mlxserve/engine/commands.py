"""The commands that are sent to the engine's thread, and the outputs that it sends back."""

from dataclasses import dataclass, field

import numpy as np

from mlxserve.core.events import EndedBy, Event, Progress
from mlxserve.engine.encode import EncoderRequest
from mlxserve.engine.generate.request import GenerationRequest, LanguageModel
from mlxserve.errors import MlxserveError, RequestError
from mlxserve.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class LoadModel:
    """Load the default model as the server starts. If it cannot be loaded, the engine dies."""

    model: LanguageModel


@dataclass(frozen=True)
class AddRequest:
    request: GenerationRequest
    model: LanguageModel


@dataclass(frozen=True)
class AddEncoderRequest:
    request: EncoderRequest


@dataclass(frozen=True)
class Cancel:
    request_id: str


@dataclass(frozen=True)
class EndThinking:
    request_id: str
    cause: EndedBy


@dataclass(frozen=True)
class GrammarAnswer:
    """The masks that a request's grammar was asked for, or why there are none."""

    request_id: str
    masks: tuple[bytes, ...] = ()
    error: Exception | None = None


@dataclass(frozen=True)
class Save:
    """The server has been idle for a while, so the disk cache may be written."""


@dataclass(frozen=True)
class ClearCache:
    """Forget the conversations in memory, and answer with `CacheCleared`."""


@dataclass(frozen=True)
class Unload:
    """Give back a model's memory once it has no requests, unless another request for it comes first."""

    model: str | None = None
    """None means every chat model."""


@dataclass(frozen=True)
class UnloadEncoders:
    """Give back the memory of every encoder, as `Unload` does for chat models."""


@dataclass(frozen=True)
class Stop:
    pass


Command = (
    LoadModel
    | AddRequest
    | AddEncoderRequest
    | Cancel
    | EndThinking
    | GrammarAnswer
    | Save
    | ClearCache
    | Unload
    | UnloadEncoders
    | Stop
)


@dataclass(slots=True)
class RequestEvent:
    request_id: str
    event: Event | Progress
    time: float
    """When the event happened, by `time.monotonic`."""


@dataclass(frozen=True, eq=False)
class EncoderResult:
    request_id: str
    outcome: np.ndarray | RequestError
    """A row for each text, in their given order."""
    started_at: float | None
    """When the request's first pass began, by `time.monotonic`."""


@dataclass(frozen=True)
class LoadedModel:
    checkpoint: Checkpoint
    weight_bytes: int


@dataclass(frozen=True)
class EngineStatus:
    loaded: dict[str, LoadedModel] = field(default_factory=dict)
    memory_bytes: int = 0
    cache_bytes: int = 0
    capacity_bytes: int = 0


@dataclass(frozen=True)
class RankStatus:
    rank: int
    share: str
    """The part of the model that this rank holds, in words."""
    memory_bytes: int
    capacity_bytes: int


@dataclass(frozen=True)
class CacheCleared:
    pass


@dataclass(frozen=True)
class Died:
    """The engine can do no more."""

    error: MlxserveError


EngineOutput = RequestEvent | EncoderResult | EngineStatus | CacheCleared | Died
