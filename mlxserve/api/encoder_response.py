"""Carries embeddings or scores to their client, and stops the work if the client leaves."""

from collections.abc import Callable, Iterator

import pydantic_core
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mlxserve.api.streaming import unless_client_leaves
from mlxserve.core.encoders import Encoded, EncodeRequest
from mlxserve.core.request import Json
from mlxserve.server.client import EngineClient
from mlxserve.server.pending import Encoding
from mlxserve.server.threads import off_the_loop

_MOST_NUMBERS_IN_A_SMALL_REPLY = 2**16


class EncodedResponse(Response):
    def __init__(self, request: EncodeRequest, translate: Callable[[Encoded], Json]) -> None:
        """`translate` builds the body. It may give an iterator in place of a top-level list."""
        super().__init__()
        self._request, self._translate = request, translate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await unless_client_leaves(self._serve(scope, receive, send), receive)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        engine: EngineClient = scope["app"].state.engine
        encoding = Encoding(self._request, scope["arrival"])
        encoded = encoding.encoded(await engine.complete(encoding))
        is_large = encoded.values.size > _MOST_NUMBERS_IN_A_SMALL_REPLY
        body = await off_the_loop(lambda: _to_json(self._translate(encoded)), is_large=is_large)
        await Response(body, media_type="application/json")(scope, receive, send)


def _to_json(reply: Json) -> bytes:
    """Serialise iterators one item at a time.

    Millions of numbers at once would take gigabytes as Python objects, and would hold the GIL for long.
    """

    def written(value: object) -> bytes:
        if isinstance(value, Iterator):
            return b"[%b]" % b",".join(map(pydantic_core.to_json, value))
        return pydantic_core.to_json(value)

    return b"{%b}" % b",".join(written(key) + b":" + written(value) for key, value in reply.items())
