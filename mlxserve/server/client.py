"""The event loop's side of the engine: requests go in, and each one's events come out."""

import asyncio
import contextlib
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator, Sized
from dataclasses import replace
from typing import Literal

from mlxserve.cache import folder
from mlxserve.config.settings import Settings
from mlxserve.core.encoders import Encoded, EncodeRequest, EncoderTask
from mlxserve.core.events import EndedBy, Event, Failed, Finished, Progress
from mlxserve.core.request import ChatRequest
from mlxserve.engine.commands import (
    AddEncoderRequest,
    AddRequest,
    CacheCleared,
    Cancel,
    ClearCache,
    Command,
    Died,
    EncoderResult,
    EndThinking,
    EngineOutput,
    EngineStatus,
    LoadModel,
    RankStatus,
    RequestEvent,
    Unload,
    UnloadEncoders,
)
from mlxserve.engine.generate.request import GenerationRequest, LanguageModel
from mlxserve.errors import EngineFailure, MlxserveError, RequestError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.server.frontend import Frontend
from mlxserve.server.metrics import Metrics
from mlxserve.server.registry import Registry
from mlxserve.server.reply import Arrival, Reply
from mlxserve.server.threads import off_the_loop
from mlxserve.server.timers import IdleTimers, StallWatch

# Some templates, such as Gemma 4's, take time that grows with the square of the number of messages.
_LONGEST_QUICK_CONVERSATION = 200


class EngineClient:
    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        send: Callable[[Command], None],
        heartbeat: Callable[[], int | None],
    ) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.status = EngineStatus()
        # The daemon replaces these two in a cluster. On a single Mac they return empty lists.
        self.ranks: Callable[[], list[RankStatus]] = list
        self.absent_ranks: Callable[[], list[int]] = list
        self.replies: dict[str, Reply] = {}
        self._encodings: dict[str, asyncio.Future[EncoderResult]] = {}
        self.failure: MlxserveError | None = None
        self.started = asyncio.Event()
        """Set once the default model has loaded, or never will."""
        self.dead = asyncio.Event()
        self.registry = registry
        self._send_to_core = send
        # The two kinds are timed separately, or steady embedding requests would keep an idle chat model
        # loaded.
        self._chat_timers = IdleTimers(self._send, settings.idle_unload, Unload())
        self._encoder_timers = IdleTimers(self._send, settings.idle_unload, UnloadEncoders())
        self._stall_watch = StallWatch(heartbeat, lambda: bool(self.num_requests), self._stalled)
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
    def num_requests(self) -> int:
        """The requests that were sent to the engine and have not ended."""
        return len(self.replies) + len(self._encodings)

    def load(self, model: LanguageModel) -> None:
        self._send(LoadModel(model))

    async def unload(self, asked: str | None) -> str:
        """Free a model as soon as its requests have ended. Returns its name."""
        encoder = await self.find_encoder(asked)
        name = encoder[0].name if encoder else await self.registry.resolve(asked)
        self._send(Unload(name))
        return name

    async def checkpoints(self, *, with_encoders: bool = False) -> list[Checkpoint]:
        if not self.registry.default:
            await self.started.wait()
        if self.settings.shard and self.registry.default:
            return [self.registry.default]
        encoders = await self.registry.encoders.checkpoints() if with_encoders else []
        return [*await self.registry.checkpoints(), *encoders]

    async def find_encoder(self, asked: str | None) -> tuple[Checkpoint, EncoderTask] | None:
        await self._until_open()
        return await self.registry.encoders.find(asked)

    async def frontend(self, name: str | None = None) -> Frontend:
        await self._until_open()
        in_use = {*self.status.loaded, *(reply.model for reply in self.replies.values())}
        return await self.registry.frontend(name, in_use)

    async def submit(self, chat: ChatRequest, id_prefix: str, arrival: Arrival) -> Reply:
        request_id = id_prefix + secrets.token_hex(12)
        arrival = replace(arrival, is_large=arrival.is_large or _is_slow_to_prepare(chat))
        with self._place_in_queue():
            frontend = await self.frontend(chat.model)
            request, prompt = await off_the_loop(
                lambda: frontend.build(request_id, chat), is_large=arrival.is_large
            )
        self._note_arrival(self._chat_timers)
        reply = self.replies[request.id] = Reply(request, frontend, prompt, arrival)
        self._send(AddRequest(request, frontend.model))
        if chat.unloads_model:
            self._send(Unload(request.model))
        return reply

    async def encode(self, asked: EncodeRequest, arrival: Arrival) -> Encoded:
        """Cancelling this stops the work."""
        request_id = f"{asked.task}-{secrets.token_hex(12)}"
        with self._place_in_queue():
            await self._until_open()
            frontend = await self.registry.encoders.frontend(asked.model, asked.task, self.status.loaded)
            request = await off_the_loop(lambda: frontend.build(request_id, asked), is_large=arrival.is_large)
        self._note_arrival(self._encoder_timers)
        pending = self._encodings[request_id] = asyncio.get_running_loop().create_future()
        self._send(AddEncoderRequest(request))
        if asked.unloads_model:
            self._send(Unload(request.model_name))
        try:
            result = await pending
        except asyncio.CancelledError:
            self._send(Cancel(request_id))
            raise
        finally:
            del self._encodings[request_id]
            self._note_departure(self._encodings, self._encoder_timers)
        self.metrics.encoded(request, arrival, result)
        if isinstance(result.outcome, RequestError):
            raise result.outcome
        waited = (result.started_at or arrival.time) - arrival.time
        return Encoded(request.model_name, result.outcome, request.num_tokens, waited)

    async def count_tokens(self, chat: ChatRequest, *, is_large: bool) -> int:
        with self._place_in_queue():
            frontend = await self.frontend(chat.model)
            return await off_the_loop(
                lambda: frontend.count_tokens(chat), is_large=is_large or _is_slow_to_prepare(chat)
            )

    async def clear_cache(self) -> None:
        """Forget every conversation, in memory and on disk. A running one is stored when it ends."""
        if self.health == "ok":
            self._cleared_at = time.monotonic()
            self._clearings.append(cleared := asyncio.Event())
            self._send(ClearCache())
            await cleared.wait()
        await asyncio.to_thread(folder.clear, self.settings.cache_root)
        self.registry.forget_turns()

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
            await asyncio.wait_for(self._idle.wait(), seconds if self.num_requests else 0)

    def receive(self, outputs: list[EngineOutput]) -> None:
        for output in outputs:
            match output:
                case RequestEvent(request_id, event, at) if reply := self.replies.get(request_id):
                    if isinstance(event, Progress):
                        self._record_progress(reply, event, at)
                    else:
                        self._deliver(reply, event, at)
                case EncoderResult():
                    self._end_encoding(output)
                case EngineStatus():
                    self.status = output
                    if output.loaded and not self.started.is_set():
                        self.started.set()
                        self._chat_timers.start()
                case CacheCleared() if self._clearings:
                    self._clearings.popleft().set()
                case Died(error):
                    self.die(error)

    def die(self, error: MlxserveError) -> None:
        self.failure = self.failure or error
        for reply in list(self.replies.values()):
            self._deliver(reply, Failed(self._unavailable()), time.monotonic())
        for request_id in self._encodings:
            self._end_encoding(EncoderResult(request_id, self._unavailable(), None))
        while self._clearings:
            self._clearings.popleft().set()
        self.started.set()
        self.dead.set()

    @contextlib.contextmanager
    def _place_in_queue(self) -> Iterator[None]:
        if self.num_requests + self._preparing >= (most := self.settings.max_queue):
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

    def _note_arrival(self, idle_timers: IdleTimers) -> None:
        self._check_open()
        self._idle.clear()
        idle_timers.cancel()

    def _note_departure(self, remaining: Sized, idle_timers: IdleTimers) -> None:
        if not len(remaining):
            idle_timers.start()
        if not self.num_requests:
            self._idle.set()

    def _end_encoding(self, result: EncoderResult) -> None:
        if (pending := self._encodings.get(result.request_id)) and not pending.done():
            pending.set_result(result)

    def _check_open(self) -> None:
        if self.failure or self._draining:
            raise self._unavailable()

    def _unavailable(self) -> RequestError:
        return RequestError(str(self.failure or "The server is stopping."), code="unavailable", status=503)

    def _record_progress(self, reply: Reply, progress: Progress, at: float) -> None:
        """Record the progress, and start the thinking time limit at the first reasoning token."""
        reply.record_progress(progress, at)
        seconds = reply.request.thinking.allowance.seconds
        if seconds is not None and progress.thinking.tokens and not reply.time_limit:
            delay = at + seconds - time.monotonic()
            reply.time_limit = asyncio.get_running_loop().call_later(
                delay, self.end_thinking, reply.id, "time"
            )

    def _deliver(self, reply: Reply, event: Event, at: float) -> None:
        event = reply.put(event, at)
        if not isinstance(event, Finished | Failed):
            return
        if reply.time_limit:
            reply.time_limit.cancel()
        del self.replies[reply.id]
        self._note_departure(self.replies, self._chat_timers)
        if isinstance(event, Failed):
            self.metrics.failed(reply, event.error)
        else:
            self.metrics.finished(reply, event)
            self._prepare_next_turn(reply, event)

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

        settings = frontend.model.settings
        if settings.prewarm and settings.cache_size != 0 and not self._draining:
            off_the_loop(prewarm, is_large=reply.arrival.is_large)


def _is_slow_to_prepare(chat: ChatRequest) -> bool:
    return chat.length > _LONGEST_QUICK_CONVERSATION or bool(chat.pictures)
