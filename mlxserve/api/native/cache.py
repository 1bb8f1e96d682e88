"""Making the server forget its conversations."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.server.client import EngineClient


async def clear(http: Request) -> Response:
    engine: EngineClient = http.app.state.engine
    http.app.state.responses.clear()
    await engine.clear_cache()
    return JSONResponse({"cleared": True, "running_requests": len(engine.replies)})
