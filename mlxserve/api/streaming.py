"""Carries one reply to its client, streamed or whole, and stops the work if the client leaves."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from mlxserve.api.budget_header import with_header_budget
from mlxserve.api.inline_reasoning import InlineReasoning
from mlxserve.api.translator import Translator
from mlxserve.core.events import Event, Failed, Finished
from mlxserve.core.request import ChatRequest, Json
from mlxserve.errors import MlxserveError, RequestError, as_request_error, cancelled
from mlxserve.server import request_log
from mlxserve.server.client import EngineClient
from mlxserve.server.reply import Reply

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}}


async def unless_client_leaves(serving: Coroutine[None, None, None], receive: Receive) -> None:
    async def until_client_leaves() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = [asyncio.create_task(work) for work in (serving, until_client_leaves())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()


class ErrorResponse(JSONResponse):
    def __init__(self, error: RequestError, body: Json) -> None:
        super().__init__(body, error.status, _ERROR_HEADERS.get(error.status))


class ReplyResponse(Response):
    def __init__(self, request: ChatRequest, translator: Translator, *, stream: bool) -> None:
        super().__init__()
        self._request = request
        self._translator = translator
        self._streams = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await unless_client_leaves(self._serve(scope, receive, send), receive)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        engine: EngineClient = scope["app"].state.engine
        translator = self._translator
        # An error that is reported inside a stream needs an id and a model, even if no reply ever starts.
        translator.reply_id = f"{translator.id_prefix}refused"
        translator.model = self._request.model or "default"
        try:
            request = with_header_budget(self._request, Headers(scope=scope))
            await engine.submit(reply := Reply(request, translator.id_prefix, scope["arrival"]))
        except Exception as error:
            if not isinstance(error, MlxserveError):
                log.exception("Could not prepare a request")
            request_error = as_request_error(error)
            request_log.current.get().refused(request_error)
            return await self._fail(request_error, scope, receive, send)
        translator.reply_id, translator.model = reply.id, reply.model
        try:
            await self._send_reply(reply, scope, receive, send)
        finally:
            engine.cancel(reply.id)

    async def _send_reply(self, reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
        inline = InlineReasoning() if self._inlines_reasoning(reply) else None

        async def take(timeout: float | None) -> list[Event]:
            events = list(map(_fail_if_cancelled, await reply.take(timeout)))
            return inline.rewrite(events) if inline else events

        keep_alive_at = time.monotonic() + KEEP_ALIVE_SECONDS
        # Wait for the first events before sending headers, so that an early failure gets its own status.
        events = await take(KEEP_ALIVE_SECONDS)
        while not self._streams and not _ends(events):
            events += await take(None)
        last = events[-1] if events else None
        if isinstance(last, Failed):
            await self._fail(last.error, scope, receive, send)
        elif self._streams:
            await self._stream(reply, events, take, keep_alive_at, send)
        else:
            whole = self._translator.collect([*self._translator.opening(), *self._chunks(events)])
            await JSONResponse(whole)(scope, receive, send)

    def _inlines_reasoning(self, reply: Reply) -> bool:
        """An answer that must fit a schema cannot have reasoning before it."""
        is_asked_for = reply.frontend.settings.reasoning_format == "inline"
        return is_asked_for and not self._request.constraint and self._translator.may_inline

    async def _stream(
        self,
        reply: Reply,
        events: list[Event],
        take: Callable[[float], Awaitable[list[Event]]],
        keep_alive_at: float,
        send: Send,
    ) -> None:
        """Keep-alives are timed from the last write, since an event of a hidden thought writes nothing."""
        await self._begin_stream(send)
        while not _ends(events):
            text = self._lines(self._translator.progress(reply) + self._chunks(events))
            if text or time.monotonic() >= keep_alive_at:
                await _write(send, text or self._translator.keep_alive())
                keep_alive_at = time.monotonic() + KEEP_ALIVE_SECONDS
            events = await take(keep_alive_at - time.monotonic())
        await self._end_stream(send, self._translator.progress(reply) + self._chunks(events))

    async def _fail(self, error: RequestError, scope: Scope, receive: Receive, send: Send) -> None:
        """Nothing has been sent yet, so the error can have its own status."""
        if self._streams and self._translator.reports_in_stream(error):
            await self._begin_stream(send)
            await self._end_stream(send, self._chunks([Failed(error)]))
        else:
            await ErrorResponse(error, self._translator.error(error))(scope, receive, send)

    async def _begin_stream(self, send: Send) -> None:
        headers = [(b"content-type", self._translator.media_type.encode()), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _write(send, self._lines(self._translator.opening()))

    async def _end_stream(self, send: Send, chunks: list[Json]) -> None:
        await _write(send, self._lines(chunks) + self._translator.last_line, is_last=True)

    def _chunks(self, events: list[Event]) -> list[Json]:
        return [chunk for event in events for chunk in self._translator.chunks(event)]

    def _lines(self, chunks: list[Json]) -> str:
        return "".join(map(self._translator.line, chunks))


async def _write(send: Send, text: str, *, is_last: bool = False) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})


def _fail_if_cancelled(event: Event) -> Event:
    """Report a cancelled reply as an error, so that no client mistakes it for a complete one."""
    if isinstance(event, Finished) and event.reason == "cancelled":
        return Failed(cancelled())
    return event


def _ends(events: list[Event]) -> bool:
    return bool(events) and isinstance(events[-1], Finished | Failed)
