"""The commands that are sent to the engine's thread, and the outputs that it sends back."""

from dataclasses import dataclass, field

from mlxserve.core.events import Done, EndedBy, Event, Progress
from mlxserve.engine.encode import EncoderRequest
from mlxserve.engine.generate.request import GenerationRequest
from mlxserve.engine.generate.step import Abilities
from mlxserve.errors import MlxserveError
from mlxserve.models.spec import OpenModel


@dataclass(frozen=True)
class LoadRequest:
    """It asks only that its model be loaded."""

    id: str


Request = GenerationRequest | EncoderRequest | LoadRequest


@dataclass(frozen=True)
class AddRequest:
    request: Request
    model: OpenModel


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

    model: str


@dataclass(frozen=True)
class Stop:
    pass


Command = AddRequest | Cancel | EndThinking | GrammarAnswer | Save | ClearCache | Unload | Stop


@dataclass(slots=True)
class RequestEvent:
    request_id: str
    event: Event | Progress | Done
    time: float
    """When the event happened, by `time.monotonic`."""


@dataclass(frozen=True)
class LoadedModel:
    model: OpenModel
    weight_bytes: int
    abilities: Abilities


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


EngineOutput = RequestEvent | EngineStatus | CacheCleared | Died
