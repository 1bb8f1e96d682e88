"""A request on the event loop's side, from its arrival to its last event."""

import asyncio
import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

from mlxserve.config.settings import Preset
from mlxserve.core.encoders import Encoded, EncodeRequest, Task
from mlxserve.core.events import Done, Failed
from mlxserve.engine.commands import Command, LoadRequest, Request
from mlxserve.models.names import Entry
from mlxserve.server.encoder_frontend import EncoderFrontend
from mlxserve.server.registry import AnyFrontend

E = TypeVar("E")


@dataclass(frozen=True)
class Arrival:
    """How a request came in."""

    time: float
    """The value of `time.monotonic` just before the body was read."""
    client: str
    is_large: bool


class Pending(ABC, Generic[E]):
    task: Task | None = None
    """The kind of model that it needs, if not any will do."""
    reads_files = False
    """Even a loaded model must read more of its files for it."""
    reloads = False
    """It wants the model's files as they are now."""
    entry: Entry
    """What its name for a model means. This is settled once, when it is submitted."""

    def __init__(
        self, id_prefix: str, asked_model: str | None, keep_alive: float | None, arrival: Arrival
    ) -> None:
        self.id = id_prefix + secrets.token_hex(12)
        self.asked_model, self.keep_alive, self.arrival = asked_model, keep_alive, arrival
        self.may_start_over = True
        self.later_commands: list[Command] = []
        self._events: list[E] = []  # buffered, so that a slow reader never holds up the engine
        self._has_events = asyncio.Event()

    @property
    def model(self) -> str:
        return self.entry.model.name

    @abstractmethod
    def build(self, frontend: AnyFrontend, preset: Preset | None) -> Request:
        """Check it against its model, and turn it into what the engine runs. This runs in a thread."""

    def put(self, event: E) -> None:
        self._events.append(event)
        self._has_events.set()

    async def take(self, timeout: float | None) -> list[E]:
        """The events since the last call. There may be none, as after `timeout` seconds."""
        try:
            async with asyncio.timeout(timeout):
                await self._has_events.wait()
        except TimeoutError:
            return []
        self._has_events.clear()
        events, self._events = self._events, []
        return events


class Loading(Pending[Done | Failed]):
    reloads = True

    def build(self, frontend: AnyFrontend, preset: Preset | None) -> Request:
        return LoadRequest(self.id)


class Encoding(Pending[Done | Failed]):
    def __init__(self, asked: EncodeRequest, arrival: Arrival) -> None:
        super().__init__(f"{asked.task}-", asked.model, asked.keep_alive, arrival)
        self.asked, self.task, self.reloads = asked, asked.task, not asked.texts
        self.num_tokens = 0

    def build(self, frontend: AnyFrontend, preset: Preset | None) -> Request:
        assert isinstance(frontend, EncoderFrontend)
        request = frontend.build(self.id, self.asked)
        self.num_tokens = request.num_tokens
        return request

    def encoded(self, done: Done) -> Encoded:
        waited = (done.started_at or self.arrival.time) - self.arrival.time
        return Encoded(self.model, done.values, self.num_tokens, waited)
