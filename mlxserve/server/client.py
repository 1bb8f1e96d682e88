"""The event loop's side of the engine: requests go in, and each one's events come out."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Literal

from mlxserve.cache import folder
from mlxserve.config.settings import Settings
from mlxserve.config.sources import config_contents
from mlxserve.core.encoders import Task
from mlxserve.core.events import Done, EndedBy, Event, Failed, Finished, Progress
from mlxserve.core.request import ChatRequest
from mlxserve.engine.commands import (
    AddRequest,
    CacheCleared,
    Cancel,
    ClearCache,
    Command,
    Died,
    EndThinking,
    EngineOutput,
    EngineStatus,
    LoadRequest,
    RankStatus,
    RequestEvent,
    Save,
    Unload,
)
from mlxserve.engine.generate.request import GenerationRequest
from mlxserve.errors import (
    EngineFailure,
    FilesChanged,
    MlxserveError,
    RequestError,
    RequestFailed,
    as_request_error,
)
from mlxserve.models.names import Entry
from mlxserve.models.spec import OpenModel
from mlxserve.server import timers
from mlxserve.server.frontend import Frontend
from mlxserve.server.metrics import Metrics
from mlxserve.server.pending import Encoding, Pending
from mlxserve.server.registry import Registry
from mlxserve.server.reply import Reply, is_slow_to_prepare
from mlxserve.server.threads import off_the_loop

_FIRST_LOAD = "first-load"


class EngineClient:
    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        send: Callable[[Command], None],
        heartbeat: Callable[[], int | None],
    ) -> None:
        self.settings, self.registry = settings, registry
        self.config_at_start = config_contents()
        self.metrics = Metrics()
        self.status = EngineStatus()
        # The daemon replaces these two in a cluster. On a single Mac they return empty lists.
        self.ranks: Callable[[], list[RankStatus]] = list
        self.absent_ranks: Callable[[], list[int]] = list
        self.pending: dict[str, Pending[Any]] = {}
        """The requests that were sent to the engine and have not ended."""
        self.failure: MlxserveError | None = None
        self.started = asyncio.Event()
        """Set once the default model has loaded, or never will."""
        self.dead = asyncio.Event()
        self.idle_timers = timers.IdleTimers(self._unload_now, settings.idle_unload)
        registry.in_use = lambda: self.idle_timers.in_use
        self._send_to_core = send
        self._stall_watch = timers.StallWatch(heartbeat, lambda: bool(self.pending), self._stalled)
        self._save_timer: asyncio.TimerHandle | None = None
        self._starting_over: set[asyncio.Task[None]] = set()
        self._clearings: deque[asyncio.Event] = deque()
        self._cleared_at = 0.0
        self._preparing = 0
        self._draining = False
        self._idle = asyncio.Event()

    @property
    def health(self) -> Literal["ok", "loading", "stopping", "dead"]:
        if self._draining or self.failure:
            return "stopping" if self._draining else "dead"
        return "ok" if self.started.is_set() else "loading"

    @property
    def replies(self) -> dict[str, Reply]:
        return {key: each for key, each in list(self.pending.items()) if isinstance(each, Reply)}

    # What clients ask for

    def start(self, default: OpenModel) -> None:
        """Load the default model. If that fails, the server ends."""
        self._send(AddRequest(LoadRequest(_FIRST_LOAD), default))

    async def resolve(self, asked: str | None, task: Task | None = None) -> Entry:
        await self._until_open()
        return await self.registry.resolve(asked, task)

    async def entries(self) -> list[Entry]:
        if not self.registry.frontends:  # the default model may still be downloading
            await self.started.wait()
        return await self.registry.entries()

    async def submit(self, pending: Pending[Any]) -> None:
        """Raises if the request is refused. Otherwise its events follow, until it ends or is cancelled."""
        with self._place_in_queue():
            entry = await self.resolve(pending.asked_model, pending.task)
            pending.entry = entry
            self.idle_timers.hold(pending.model)
            try:
                command = await self._prepare(pending)
                self._check_open()
            except BaseException:
                self.idle_timers.release(pending.model)
                raise
        self.pending[pending.id] = pending
        self._idle.clear()
        self.idle_timers.keep_alive(pending.model, pending.keep_alive)
        if isinstance(pending, Reply) and self._save_timer:
            self._save_timer.cancel()
        self._send(command)

    async def complete(self, pending: Pending[Done | Failed]) -> Done:
        """Submit a request that has only one event, and wait for that. Cancelling this stops the work."""
        await self.submit(pending)
        try:
            [outcome] = await pending.take(None)
        finally:
            self.cancel(pending.id)
        if isinstance(outcome, Failed):
            raise outcome.error
        return outcome

    async def count_tokens(self, chat: ChatRequest, *, is_large: bool) -> int:
        with self._place_in_queue():
            frontend = await self.frontend(await self.resolve(chat.model, "chat"))
            return await off_the_loop(
                lambda: frontend.count_tokens(chat), is_large=is_large or is_slow_to_prepare(chat)
            )

    async def frontend(self, entry: Entry) -> Frontend:
        """The frontend of a chat or base model, which need not be loaded."""
        frontend = await self.registry.frontend(entry.model)
        assert isinstance(frontend, Frontend)
        return frontend.under(entry.preset)

    async def unload(self, asked: str | None) -> str:
        """Free a model as soon as its requests have ended. Returns its name."""
        name = (await self.resolve(asked)).model.name
        self.idle_timers.keep_alive(name, 0)
        return name

    async def clear_cache(self) -> None:
        """Forget every conversation, in memory and on disk. A running one is stored when it ends."""
        if self.health == "ok":
            self._cleared_at = time.monotonic()
            self._clearings.append(cleared := asyncio.Event())
            self._send(ClearCache())
            await cleared.wait()
        await asyncio.to_thread(folder.clear, self.settings.cache_root)
        self.registry.forget_turns()

    def cancel(self, request_id: str) -> None:
        self._steer(Cancel(request_id))

    def end_thinking(self, reply_id: str, cause: EndedBy) -> None:
        self._steer(EndThinking(reply_id, cause))

    async def drain(self, seconds: float) -> None:
        """Admit nothing more, and give what is running the time to answer."""
        self._draining = True
        for reply_id in self.replies:
            self.end_thinking(reply_id, "shutdown")
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), seconds if self.pending else 0)

    # What the engine says

    def receive(self, outputs: list[EngineOutput]) -> None:
        for output in outputs:
            match output:
                case RequestEvent(request_id, event, at) if pending := self.pending.get(request_id):
                    self._deliver(pending, event, at)
                case RequestEvent(request_id, event) if request_id == _FIRST_LOAD:
                    self._end_first_load(event.error if isinstance(event, Failed) else None)
                case EngineStatus():
                    self.status = output
                    self.registry.loaded = output.loaded
                case CacheCleared() if self._clearings:
                    self._clearings.popleft().set()
                case Died(error):
                    self.die(error)

    def die(self, error: MlxserveError) -> None:
        self.failure = self.failure or error
        for pending in list(self.pending.values()):
            self._deliver(pending, Failed(self._unavailable()), time.monotonic())
        while self._clearings:
            self._clearings.popleft().set()
        self.started.set()
        self.dead.set()

    def _end_first_load(self, error: RequestError | None) -> None:
        if error:
            self.die(MlxserveError(error.cause) if isinstance(error, RequestFailed) else error)
        self.idle_timers.keep_alive(self.registry.table.default_name, None)
        self.started.set()

    def _deliver(self, pending: Pending[Any], event: Event | Progress | Done, at: float) -> None:
        if isinstance(event, Failed) and isinstance(event.error, FilesChanged) and pending.may_start_over:
            pending.may_start_over, pending.reloads = False, True
            self._starting_over.add(task := asyncio.create_task(self._start_over(pending)))
            task.add_done_callback(self._starting_over.remove)
            return
        if isinstance(pending, Reply) and not isinstance(event, Done):
            if isinstance(event, Progress):
                self._record_progress(pending, event, at)
                return
            event = pending.record(event, at)
        pending.put(event)
        if isinstance(event, Finished | Done | Failed):
            self._end(pending, event)

    def _end(self, pending: Pending[Any], outcome: Finished | Done | Failed) -> None:
        del self.pending[pending.id]
        self.idle_timers.release(pending.model)
        if isinstance(outcome, Failed):
            self.registry.keep_what_is_loaded(pending.model)
        if not self.pending:
            self._idle.set()
        if isinstance(pending, Encoding):
            self.metrics.encoded(pending, has_failed=isinstance(outcome, Failed))
            return
        if not self.replies:
            self._save_when_quiet()
        if isinstance(pending, Reply):
            if pending.time_limit:
                pending.time_limit.cancel()
            if isinstance(outcome, Failed):
                self.metrics.failed(pending, outcome.error)
            elif isinstance(outcome, Finished):
                self.metrics.finished(pending, outcome)
                self._prepare_next_turn(pending, outcome)

    def _record_progress(self, reply: Reply, progress: Progress, at: float) -> None:
        """Record the progress, and start the thinking time limit at the first reasoning token."""
        reply.record_progress(progress, at)
        seconds = reply.request.thinking.allowance.seconds
        if seconds is not None and progress.thinking.tokens and not reply.time_limit:
            delay = at + seconds - time.monotonic()
            reply.time_limit = asyncio.get_running_loop().call_later(
                delay, self.end_thinking, reply.id, "time"
            )

    def _prepare_next_turn(self, reply: Reply, end: Finished) -> None:
        if not (prompt := reply.prompt):
            return
        # This must happen before the client sees the end of the reply, or its next turn could arrive first.
        prompt.remember(end)
        frontend, loop, ended_at = reply.frontend, asyncio.get_running_loop(), time.monotonic()

        def send(request: GenerationRequest) -> None:
            if ended_at > self._cleared_at:
                self._send(AddRequest(request, frontend.model))

        def prewarm() -> None:
            if request := frontend.prewarm(reply.request, prompt, end):
                loop.call_soon_threadsafe(send, request)

        if frontend.settings.prewarm and frontend.settings.cache_size != 0 and not self._draining:
            off_the_loop(prewarm, is_large=reply.arrival.is_large)

    # On the way to the engine

    async def _prepare(self, pending: Pending[Any]) -> AddRequest:
        entry = pending.entry
        frontend = await self.registry.frontend(
            entry.model, reads_files=pending.reads_files, reloads=pending.reloads
        )
        request = await off_the_loop(
            lambda: pending.build(frontend, entry.preset), is_large=pending.arrival.is_large
        )
        return AddRequest(request, frontend.model)

    async def _start_over(self, pending: Pending[Any]) -> None:
        """The model's files changed while the request waited, so it is built again for the new ones."""
        try:
            command = await self._prepare(pending)
        except Exception as error:
            if pending.id in self.pending:
                self._deliver(pending, Failed(as_request_error(error)), time.monotonic())
        else:
            for each in (command, *pending.later_commands):
                self._send(each)

    def _steer(self, command: Cancel | EndThinking) -> None:
        if (pending := self.pending.get(command.request_id)) and command not in pending.later_commands:
            pending.later_commands.append(command)
            self._send(command)

    def _unload_now(self, model: str) -> None:
        self._send(Unload(model))

    def _save_when_quiet(self) -> None:
        if self._save_timer:
            self._save_timer.cancel()
        self._save_timer = asyncio.get_running_loop().call_later(
            timers.QUIET_SECONDS_BEFORE_SAVING, self._send, Save()
        )

    @contextlib.contextmanager
    def _place_in_queue(self) -> Iterator[None]:
        if len(self.pending) + self._preparing >= (most := self.settings.max_queue):
            message = f"{most} requests are running or waiting (--max-queue). Try again shortly."
            raise RequestError(message, code="queue_full", status=429)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    def _send(self, command: Command) -> None:
        self._send_to_core(command)
        self._stall_watch.expect_work()

    def _stalled(self) -> None:
        self.die(EngineFailure("The engine has stalled."))

    async def _until_open(self) -> None:
        # A request waits for a model to load, but not for a rank, which might never join.
        if absent := self.absent_ranks():
            message = f"Rank {absent[0]} has not joined yet. Start mlxserve on that Mac."
            raise RequestError(message, code="unavailable", status=503)
        await self.started.wait()
        self._check_open()

    def _check_open(self) -> None:
        if self.failure or self._draining:
            raise self._unavailable()

    def _unavailable(self) -> RequestError:
        return RequestError(str(self.failure or "The server is stopping."), code="unavailable", status=503)
