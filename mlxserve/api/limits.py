"""Receiving a body, within plain limits that are checked before it is parsed."""

import asyncio
import time

from starlette.requests import Request

from mlxserve.api.client_name import client_name
from mlxserve.core.limits import LARGE_BODY_BYTES, MAX_BODY_BYTES, MAX_JSON_SEPARATORS, UPLOAD_SECONDS
from mlxserve.errors import RequestError
from mlxserve.server.pending import Arrival


async def receive_body(request: Request) -> bytes:
    """This also puts the request's `Arrival` in its scope."""
    arrived_at, body, separators = time.monotonic(), bytearray(), 0
    declared = request.headers.get("content-length", "")
    _check_size(int(declared) if declared.isdecimal() else 0, separators)
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for part in request.stream():
                body += part
                separators += sum(map(part.count, b",[{"))
                _check_size(len(body), separators)
    except TimeoutError:
        raise RequestError(f"The body took over {UPLOAD_SECONDS} seconds to arrive.", status=408) from None
    request.scope["arrival"] = Arrival(arrived_at, client_name(request.scope), len(body) > LARGE_BODY_BYTES)
    return bytes(body)


def _check_size(num_bytes: int, separators: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        message = f"The body is over {MAX_BODY_BYTES >> 20} MB."
        raise RequestError(message, code="request_too_large", status=413)
    if separators > MAX_JSON_SEPARATORS:
        message = f"The body has too many commas and opening brackets; the limit is {MAX_JSON_SEPARATORS}."
        raise RequestError(message)
