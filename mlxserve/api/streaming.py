"""Carries one reply to its client, streamed or whole, and stops the work if the client leaves."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, ClassVar

import pydantic_core
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from mlxserve.api.inline_reasoning import InlineReasoning
from mlxserve.api.limits import is_large
from mlxserve.core.events import Event, Failed, Finished, TokenLogprob
from mlxserve.core.request import ChatRequest, Json
from mlxserve.errors import MlxserveError, RequestError, as_request_error
from mlxserve.server.engine_client import EngineClient
from mlxserve.server.reply import Arrival

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}}


def to_json(value: Any) -> str:
    return pydantic_core.to_json(value).decode()


def named_event(kind: str, /, **fields: Any) -> str:
    return f"event: {kind}\ndata: {to_json({'type': kind, **fields})}\n\n"


def report(end: Finished) -> Json:
    """Our own additions, the same on every route."""
    return {"thinking": asdict(end.thinking), "timings": end.timings}


def logprob_entries(logprobs: Sequence[TokenLogprob]) -> list[Json]:
    def entry(token: TokenLogprob) -> Json:
        return {"token": token.text, "logprob": token.logprob or 0.0, "bytes": list(token.piece)}

    return [entry(token) | {"top_logprobs": list(map(entry, token.alternatives))} for token in logprobs]


class Translator(ABC):
    """One API's spelling of one reply."""

    id_prefix: ClassVar[str]
    media_type: ClassVar[str] = "text/event-stream"
    reply_id = ""
    model = ""
    may_inline = True

    def reports_in_stream(self, error: RequestError) -> bool:
        return False

    def opening(self) -> str:
        return ""

    @abstractmethod
    def keep_alive(self) -> str: ...

    @abstractmethod
    def stream(self, event: Event) -> str: ...

    @abstractmethod
    def whole(self, end: Finished) -> Json: ...

    @abstractmethod
    def error(self, error: RequestError) -> Json: ...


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
        async def until_client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = [
            asyncio.create_task(work) for work in (self._serve(scope, receive, send), until_client_leaves())
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        engine: EngineClient = scope["app"].state.engine
        translator = self._translator
        translator.reply_id = f"{translator.id_prefix}refused"
        translator.model = self._request.model or "default"
        try:
            arrival = Arrival(time.monotonic(), _client_name(scope), is_large(scope))
            reply = await engine.submit(self._request, translator.id_prefix, arrival)
        except Exception as error:
            if not isinstance(error, MlxserveError):
                log.exception("Could not prepare a request")
            return await self._fail(as_request_error(error), scope, receive, send)
        translator.reply_id, translator.model = reply.id, reply.model
        is_inline = (
            reply.frontend.model.settings.reasoning_format == "inline" and self._request.schema is None
        )
        inline = InlineReasoning() if is_inline and translator.may_inline else None

        async def take(timeout: float | None = KEEP_ALIVE_SECONDS) -> list[Event]:
            events = await reply.take(timeout)
            return inline.rewrite(events) if inline else events

        try:
            events = await take()  # wait a little, so that an early failure still gets its own status
            while not self._streams and not _ends(events):
                events = await take(None)
            if events and isinstance(last := events[-1], Failed):
                await self._fail(last.error, scope, receive, send)
            elif not self._streams and isinstance(last := events[-1], Finished):
                await JSONResponse(translator.whole(last))(scope, receive, send)
            else:
                await self._begin_stream(send)
                while not await self._write(events, send):
                    events = await take()
        finally:
            engine.cancel(reply.id)

    async def _fail(self, error: RequestError, scope: Scope, receive: Receive, send: Send) -> None:
        """Nothing has been sent yet, so the error can have its own status."""
        if self._streams and self._translator.reports_in_stream(error):
            await self._begin_stream(send)
            await self._write([Failed(error)], send)
        else:
            await ErrorResponse(error, self._translator.error(error))(scope, receive, send)

    async def _begin_stream(self, send: Send) -> None:
        headers = [(b"content-type", self._translator.media_type.encode()), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send(
            {"type": "http.response.body", "body": self._translator.opening().encode(), "more_body": True}
        )

    async def _write(self, events: list[Event], send: Send) -> bool:
        """True once the stream has ended."""
        text = "".join(map(self._translator.stream, events)) if events else self._translator.keep_alive()
        await send({"type": "http.response.body", "body": text.encode(), "more_body": not _ends(events)})
        return _ends(events)


def _ends(events: list[Event]) -> bool:
    return bool(events) and isinstance(events[-1], Finished | Failed)


def _client_name(scope: Scope) -> str:
    product = Headers(scope=scope).get("user-agent", "").partition(" ")[0][:60]
    return product.replace("Mozilla/5.0", "A browser")
