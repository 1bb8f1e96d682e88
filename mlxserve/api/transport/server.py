"""uvicorn, changed in what a daemon needs: it never polls, and never waits for ever on a client."""

import asyncio
import contextlib
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

CLIENT_TIMEOUT_SECONDS = 300.0


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        super().__init__(
            uvicorn.Config(
                app,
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
        await self.closing.wait()  # uvicorn's own wakes ten times a second


class _Connection(H11Protocol):
    """Dropped if the client neither sends its request nor reads its reply, which also cancels its work."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def _watch(self, earlier: object) -> None:
        unsent = self.transport.get_write_buffer_size()
        waits_for_client = unsent or not self.cycle or self.cycle.response_complete
        progress = (self.cycle, unsent) if waits_for_client else None
        if progress and progress == earlier:
            self.transport.abort()  # `close` would wait until the rest was read
        else:
            self._next_look = self.loop.call_later(CLIENT_TIMEOUT_SECONDS, self._watch, progress)
