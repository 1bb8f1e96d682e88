"""uvicorn, changed in what a daemon needs: it never polls, and never waits for ever on a client."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from mlxserve.core.limits import CLIENT_TIMEOUT_SECONDS


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        super().__init__(
            uvicorn.Config(
                _CountRequests(app),
                http=_Connection,
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                timeout_graceful_shutdown=2,
            )
        )
        self.closing = asyncio.Event()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the daemon handles them

    async def main_loop(self) -> None:
        # uvicorn's own loop wakes ten times a second, even when the server is idle.
        await self.closing.wait()


class _CountRequests:
    """Middleware that counts a connection's requests, so that it knows when it is waiting for its client."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection: _Connection = scope["state"]["connection"]
        connection.requests_begun += 1
        try:
            await self._app(scope, receive, send)
        finally:
            connection.requests_ended += 1


class _Connection(asyncio.Protocol):
    """A connection that is dropped if its client neither sends a request nor reads its reply.

    Dropping it also cancels its work. Everything else is passed on to uvicorn's protocol, through asyncio's
    public interface alone.
    """

    def __init__(self, app_state: dict[str, Any], **arguments: Any) -> None:
        self._http: asyncio.Protocol = H11Protocol(app_state=app_state | {"connection": self}, **arguments)
        self.requests_begun = self.requests_ended = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._http.connection_made(self._transport)
        self._drop_if_stalled(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        self._http.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._http.data_received(data)

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def _drop_if_stalled(self, earlier: tuple[int, int] | None) -> None:
        unsent = self._transport.get_write_buffer_size()
        waits_for_client = unsent or self.requests_begun == self.requests_ended
        progress = (self.requests_begun, unsent) if waits_for_client else None
        if progress and progress == earlier:
            self._transport.abort()  # `close` would wait until the rest was read
        else:
            loop = asyncio.get_running_loop()
            self._next_check = loop.call_later(CLIENT_TIMEOUT_SECONDS, self._drop_if_stalled, progress)
