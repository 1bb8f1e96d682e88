"""The event loop's side of the engine: requests go in, and each one's events come out."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Literal

from mlxserve.chat.prompt import ChatPrompt
from mlxserve.config.settings import Settings
from mlxserve.core.events import EndedBy, Event, Failed, Finished, Started
from mlxserve.core.request import ChatRequest
from mlxserve.engine.commands import (
    Admit,
    Cancel,
    Command,
    Died,
    EndThinking,
    EngineOutput,
    EngineStatus,
    GenerationRequest,
    Load,
    ModelSpec,
    RequestEvent,
)
from mlxserve.errors import EngineFailure, MlxserveError, RequestError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.server.frontend import Frontend
from mlxserve.server.metrics import Metrics
from mlxserve.server.registry import Registry
from mlxserve.server.threads import Lane, off_the_loop
from mlxserve.server.timers import Timers

_LONGEST_QUICK_CONVERSATION = 200  # some templates, such as Gemma 4's, take time with its square


class Reply:
    """One request's events, buffered so that a slow reader never holds up the engine."""

    def __init__(
        self, job: GenerationRequest, frontend: Frontend, prompt: ChatPrompt | None, client: str, lane: Lane
    ) -> None:
        self.id = job.id
        self.model = job.model.name
        self.job = job
        """The engine's now. Only its counters may be read from here."""
        self.frontend = frontend
        self.prompt = prompt
        self.client = client
        self.lane: Lane = lane
        self.began = time.monotonic()
        self.time_limit: asyncio.TimerHandle | None = None
        self._stage: Literal["waiting", "reading", "answering"] = "waiting"
        self._events: list[Event] = []
        self._arrived = asyncio.Event()

    @property
    def state(self) -> Literal["waiting", "reading", "thinking", "answering"]:
        return "thinking" if self._stage == "answering" and self.job.processor.is_thinking else self._stage

    def put(self, event: Event) -> None:
        self._stage = "reading" if isinstance(event, Started) else "answering"
        self._events.append(event)
        self._arrived.set()

    async def take(self, timeout: float | None) -> list[Event]:
        """All that has happened since the last call, or nothing after `timeout` seconds."""
        try:
            async with asyncio.timeout(timeout):
                await self._arrived.wait()
        except TimeoutError:
            return []
        self._arrived.clear()
        events, self._events = self._events, []
        return events


class EngineClient:
    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        send: Callable[[Command], None],
        heartbeat: Callable[[], int],
    ) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.status = EngineStatus()
        self.replies: dict[str, Reply] = {}
        self.failure: MlxserveError | None = None
        self.settled = asyncio.Event()
        """Set once the default model has loaded, or never will."""
        self.dead = asyncio.Event()
        self._registry = registry
        self._send = send
        self._timers = Timers(send, heartbeat, self._stalled, settings.idle_unload)
        self._preparing = 0
        self._draining = False
        self._idle = asyncio.Event()

    @property
    def health(self) -> Literal["ok", "loading", "stopping", "dead"]:
        if self._draining or self.failure:
            return "stopping" if self._draining else "dead"
        return "ok" if self.settled.is_set() else "loading"

    def load(self, model: ModelSpec) -> None:
        self._timers.work_begins()
        self._send(Load(model))

    async def checkpoints(self) -> list[Checkpoint]:
        if not self._registry.default:
            await self.settled.wait()
        return await self._registry.checkpoints()

    async def frontend(self, name: str | None = None) -> Frontend:
        await self.settled.wait()
        self._check_open()
        in_use = {*self.status.loaded, *(reply.model for reply in self.replies.values())}
        return await self._registry.frontend(name, in_use)

    async def submit(self, request: ChatRequest, id_prefix: str, client: str, *, is_large: bool) -> Reply:
        job_id, lane = id_prefix + secrets.token_hex(12), _lane_for(request, is_large)
        with self._place_in_queue():
            frontend = await self.frontend(request.model)
            job, prompt = await off_the_loop(lambda: frontend.build(job_id, request), lane)
        self._check_open()
        if not self.replies:
            self._idle.clear()
            self._timers.work_begins()
        reply = self.replies[job.id] = Reply(job, frontend, prompt, client, lane)
        self._send(Admit(job))
        return reply

    async def count_tokens(self, request: ChatRequest, *, is_large: bool) -> int:
        with self._place_in_queue():
            frontend = await self.frontend(request.model)
            return await off_the_loop(lambda: frontend.count_tokens(request), _lane_for(request, is_large))

    def cancel(self, reply_id: str) -> None:
        if reply_id in self.replies:
            self._send(Cancel(reply_id))

    def end_thinking(self, reply_id: str, cause: EndedBy) -> None:
        if reply_id in self.replies:
            self._send(EndThinking(reply_id, cause))

    async def drain(self, seconds: float) -> None:
        """Admit nothing more, and give what is running the time to answer."""
        self._draining = True
        for reply_id in self.replies:
            self.end_thinking(reply_id, "shutdown")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), seconds if self.replies else 0)

    def receive(self, notices: list[EngineOutput]) -> None:
        for notice in notices:
            match notice:
                case RequestEvent(job_id, event):
                    self._pass_on(job_id, event)
                case EngineStatus():
                    self.status = notice
                    if notice.loaded and not self.settled.is_set():
                        self.settled.set()
                        self._timers.work_ends()
                case Died(error):
                    self.die(error)

    def die(self, error: MlxserveError) -> None:
        self.failure = self.failure or error
        for reply_id in list(self.replies):
            self._pass_on(reply_id, Failed(self._unavailable()))
        self.settled.set()
        self.dead.set()

    @contextlib.contextmanager
    def _place_in_queue(self) -> Iterator[None]:
        if len(self.replies) + self._preparing >= (most := self.settings.max_queue):
            message = f"{most} requests are running or waiting (--max-queue). Try again shortly."
            raise RequestError(message, code="queue_full", status=429)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    def _stalled(self) -> None:
        self.die(EngineFailure("The engine has stalled."))

    def _check_open(self) -> None:
        if self.failure or self._draining:
            raise self._unavailable()

    def _unavailable(self) -> RequestError:
        return RequestError(str(self.failure or "The server is stopping."), code="unavailable", status=503)

    def _pass_on(self, job_id: str, event: Event) -> None:
        if not (reply := self.replies.get(job_id)):
            return
        reply.put(event)
        if not isinstance(event, Finished | Failed):
            processor = reply.job.processor
            if processor.seconds is not None and not reply.time_limit and reply.state == "thinking":
                loop = asyncio.get_running_loop()
                reply.time_limit = loop.call_later(processor.seconds, self.end_thinking, job_id, "time")
            return
        if reply.time_limit:
            reply.time_limit.cancel()
        del self.replies[job_id]
        if not self.replies:
            self._idle.set()
            self._timers.work_ends()
        if isinstance(event, Failed):
            self.metrics.failed(reply.id, reply.model, event.error)
        else:
            self.metrics.finished(reply.id, reply.model, event)
            self._prepare_next_turn(reply, event)

    def _prepare_next_turn(self, reply: Reply, end: Finished) -> None:
        if not (prompt := reply.prompt):
            return
        prompt.remember(end)  # before the client hears of the end, or its next turn could come first

        def prewarm() -> None:
            if job := reply.frontend.prewarm(prompt, end):
                self._send(Admit(job))

        settings = reply.frontend.model.settings
        if settings.prewarm and settings.cache_size != 0 and not self._draining:
            off_the_loop(prewarm, reply.lane)


def _lane_for(request: ChatRequest, has_large_body: bool) -> Lane:
    if has_large_body or request.length > _LONGEST_QUICK_CONVERSATION:
        return "large"
    return "schema" if request.has_grammar else "quick"
