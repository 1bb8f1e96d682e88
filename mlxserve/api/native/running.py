"""Seeing and steering the requests that are running, whichever app sent them."""

import time

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.core.request import Json
from mlxserve.errors import RequestError
from mlxserve.server.client import EngineClient
from mlxserve.server.reply import Reply


async def list_all(http: Request) -> Response:
    engine: EngineClient = http.app.state.engine
    return JSONResponse({"object": "list", "data": list(map(_entry, engine.replies.values()))})


async def answer_now(http: Request) -> Response:
    reply = _find(http)
    http.app.state.engine.end_thinking(reply.id, "client")
    return JSONResponse(_entry(reply))


async def cancel(http: Request) -> Response:
    reply = _find(http)
    http.app.state.engine.cancel(reply.id)
    return JSONResponse(_entry(reply))


def _find(http: Request) -> Reply:
    engine: EngineClient = http.app.state.engine
    if reply := engine.replies.get(http.path_params["id"]):
        return reply
    raise RequestError(
        "No request with that id is running.", param="id", code="request_not_found", status=404
    )


def _entry(reply: Reply) -> Json:
    return {
        "id": reply.id,
        "model": reply.model,
        "client": reply.arrival.client,
        "seconds": round(time.monotonic() - reply.arrival.time, 1),
        "prompt_tokens": len(reply.request.prompt),
        **reply.progress,
    }
