"""What the ranks tell each other. All of it is plain data, and travels as JSON."""

from dataclasses import dataclass
from typing import Any, get_args

from pydantic import TypeAdapter

from mlxserve.core.request import Json
from mlxserve.engine.generate.step import Abilities, Step
from mlxserve.errors import EngineFailure, MlxserveError
from mlxserve.runner.cluster.agreement import ShareFacts
from mlxserve.runner.cluster.sharding import Method

# In both directions


@dataclass(frozen=True)
class Heartbeat:
    memory_bytes: int = 0


@dataclass(frozen=True)
class Farewell:
    cause: str | None = None
    """The end of a sentence that begins with the sender's rank. None means an orderly stop."""
    is_permanent: bool = False
    """Whether starting again would fail in the same way."""

    @classmethod
    def of_failure(cls, failure: MlxserveError) -> "Farewell":
        return cls(f"has stopped. {failure}", is_permanent=not isinstance(failure, EngineFailure))

    def as_error(self, sender: int) -> MlxserveError:
        message = f"Rank {sender} {self.cause}".rstrip(".") + "."
        return MlxserveError(message) if self.is_permanent else EngineFailure(message)


# From a rank to rank 0


@dataclass(frozen=True)
class Hello:
    rank: int
    identity: dict[str, str]
    """All that must be the same on every rank."""
    capacity: int


@dataclass(frozen=True)
class Opened:
    facts: ShareFacts


@dataclass(frozen=True)
class Loaded:
    abilities: Abilities


# Rank 0's orders


@dataclass(frozen=True)
class Open:
    """Cut the model, and say what this share takes."""

    methods: tuple[Method, ...]
    capacities: tuple[int, ...]
    settings: Json
    """Rank 0's values for the settings that must be the same on every rank."""


@dataclass(frozen=True)
class Adopt:
    """Measure the prompt cache by the combined sizes, so that every rank evicts alike."""

    facts: ShareFacts


@dataclass(frozen=True)
class Load:
    pass


@dataclass(frozen=True)
class Connect:
    """Join the shares into one model, with the abilities that all of them have."""

    abilities: Abilities


@dataclass(frozen=True)
class Run:
    step: Step
    checksum: int
    """A checksum of what rank 0 holds before the step."""


@dataclass(frozen=True)
class Clear:
    pass


@dataclass(frozen=True)
class Shrink:
    room: int


@dataclass(frozen=True)
class Advance:
    room: int
    awaited: tuple[tuple[int, ...], ...]
    """The keys of the prompts that waiting requests need. It is empty unless something is evicted."""


@dataclass(frozen=True)
class Rest:
    pass


@dataclass(frozen=True)
class Reclaim:
    pass


PlainOrder = Adopt | Load | Connect | Clear | Shrink | Advance | Rest | Reclaim
"""The orders that return no result."""
Order = Open | Run | PlainOrder
Message = Heartbeat | Farewell | Hello | Opened | Loaded | Order

_ADAPTERS: dict[bytes, TypeAdapter[Any]] = {
    kind.__name__.encode(): TypeAdapter(kind) for kind in get_args(Message)
}


def encode(message: Message) -> bytes:
    """One line, with the message's kind and then its fields."""
    kind = type(message).__name__.encode()
    return b"%b %b\n" % (kind, _ADAPTERS[kind].dump_json(message))


def decode(line: bytes) -> Message:
    """Raises ValueError for a line that is not a message."""
    kind, _, fields = line.partition(b" ")
    if kind not in _ADAPTERS:
        raise ValueError("an unknown kind of message")
    message: Message = _ADAPTERS[kind].validate_json(fields)
    return message
