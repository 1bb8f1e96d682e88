"""Bounds the size of one body, and the memory of all that are being served."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlxserve.api.schemas.parsing import MAX_VALUES
from mlxserve.errors import RequestError

MAX_BODY_BYTES = 64 * 2**20
MAX_BYTES_HELD = 512 * 2**20
_LARGE_BODY_BYTES = 2**18
_BYTES_FOR_A_PARSED_VALUE = 100


def is_large(scope: Scope) -> bool:
    return bool(scope["body_bytes"] > _LARGE_BODY_BYTES)


class BodySizeLimit:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        declared = Headers(scope=scope).get("content-length", "")
        scope["body_bytes"] = values = charged = 0

        async def counting() -> Message:
            nonlocal values, charged
            _check_size(int(declared) if declared.isdecimal() else 0)
            message = await receive()
            part = message.get("body", b"")
            scope["body_bytes"] += len(part)
            _check_size(scope["body_bytes"])
            values = min(MAX_VALUES, values + sum(map(part.count, (b",", b"[", b"{"))))
            added = scope["body_bytes"] + _BYTES_FOR_A_PARSED_VALUE * values - charged
            charged, self._held = charged + added, self._held + added
            if part and is_large(scope) and self._held > MAX_BYTES_HELD:
                cause = f"The bodies of running and waiting requests take over {MAX_BYTES_HELD >> 20} MB."
                raise RequestError(f"{cause} Try again shortly.", code="queue_full", status=429)
            return message

        try:
            await self._app(scope, counting, send)
        finally:
            self._held -= charged


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The body is over {MAX_BODY_BYTES >> 20} MB."
        raise RequestError(message, code="request_too_large", status=413)
