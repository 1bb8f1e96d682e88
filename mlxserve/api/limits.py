"""The guards on a body until it is parsed: its size, its time, its values, and the memory of all bodies."""

import asyncio
import time
from dataclasses import dataclass

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from mlxserve.core.limits import (
    BYTES_PER_JSON_VALUE,
    LARGE_BODY_BYTES,
    MAX_BODY_BYTES,
    MAX_BYTES_HELD,
    MAX_JSON_VALUES,
    UPLOAD_SECONDS,
)
from mlxserve.errors import RequestError


@dataclass(eq=False)
class _BodySize:
    bytes: int = 0
    values: int = 0

    @property
    def memory(self) -> int:
        return self.bytes + BYTES_PER_JSON_VALUE * self.values


class TrackBodySizes:
    """Middleware that knows the size of each body for as long as its request is being served."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._sizes: set[_BodySize] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = _BodySize()
        scope["body_size"], scope["all_body_sizes"] = size, self._sizes
        self._sizes.add(size)
        try:
            await self._app(scope, receive, send)
        finally:
            self._sizes.remove(size)


def is_large(scope: Scope) -> bool:
    return bool(scope["body_size"].bytes > LARGE_BODY_BYTES)


async def receive_body(request: Request) -> bytes:
    request.scope["arrived_at"] = time.monotonic()
    declared = request.headers.get("content-length", "")
    _check_bytes(int(declared) if declared.isdecimal() else 0)
    size, parts = request.scope["body_size"], []
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for part in request.stream():
                parts.append(part)
                size.bytes += len(part)
                _check_bytes(size.bytes)
                _check_memory(request.scope)
    except TimeoutError:
        raise RequestError(f"The body took over {UPLOAD_SECONDS} seconds to arrive.", status=408) from None
    return b"".join(parts)


def check_values(text: bytes, scope: Scope) -> None:
    """Call this before parsing, since the parser would hold the GIL while it built millions of objects."""
    if (values := count_values(text)) > MAX_JSON_VALUES:
        raise RequestError(f"The body has too many JSON values; the limit is {MAX_JSON_VALUES}.")
    scope["body_size"].values = values
    _check_memory(scope)


def count_values(text: bytes) -> int:
    """Count the items of all arrays and objects in UTF-8 JSON. The count is exact up to the limit."""
    # An item has at most four quotes: two for its key and two for its value.
    most_quotes = 4 * (MAX_JSON_VALUES + 1)
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    between_quotes = unescaped.split(b'"', most_quotes)
    if len(between_quotes) > most_quotes:
        return MAX_JSON_VALUES + 1
    # Replace each string with a 0 and remove white space. Every item then follows a comma, or the opening
    # bracket of an array or object that is not empty.
    outline = b"0".join(between_quotes[::2]).translate(None, b" \t\r\n")
    empty = outline.count(b"[]") + outline.count(b"{}")
    return outline.count(b",") + outline.count(b"[") + outline.count(b"{") - empty


def _check_bytes(count: int) -> None:
    if count > MAX_BODY_BYTES:
        message = f"The body is over {MAX_BODY_BYTES >> 20} MB."
        raise RequestError(message, code="request_too_large", status=413)


def _check_memory(scope: Scope) -> None:
    if not is_large(scope):
        return
    # This may run in a thread while the event loop changes the set, so it works on a copy.
    sizes = scope["all_body_sizes"].copy()
    if sum(size.memory for size in sizes) > MAX_BYTES_HELD:
        cause = f"The bodies of running and waiting requests take over {MAX_BYTES_HELD >> 20} MB."
        raise RequestError(f"{cause} Try again shortly.", code="queue_full", status=429)
