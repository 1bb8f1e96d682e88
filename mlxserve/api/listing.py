"""Which models a listing holds."""

from starlette.requests import Request

from mlxserve.errors import RequestError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.server.client import EngineClient


async def listed_checkpoints(http: Request) -> list[Checkpoint]:
    """Apps offer every entry as a chat model, so encoders come only with ?task=all."""
    engine: EngineClient = http.app.state.engine
    if (task := http.query_params.get("task", "chat")) not in ("chat", "all"):
        raise RequestError("task must be chat or all.", param="task")
    return await engine.checkpoints(with_encoders=task == "all")
