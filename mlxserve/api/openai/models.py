"""What models there are, as OpenAI's clients ask for it."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.api import anthropic
from mlxserve.config.settings import Settings
from mlxserve.core.request import Json
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.context import context_length


async def list_all(http: Request) -> Response:
    engine = http.app.state.engine
    entries = [
        _entry(checkpoint, engine.registry.settings_for(checkpoint.name))
        for checkpoint in await engine.checkpoints()
    ]
    return JSONResponse({"object": "list", "data": entries, **anthropic.page_fields(entries)})


async def retrieve(http: Request) -> Response:
    frontend = await http.app.state.engine.frontend(http.path_params["name"])
    return JSONResponse(_entry(frontend.model.checkpoint, frontend.model.settings))


def _entry(checkpoint: Checkpoint, settings: Settings) -> Json:
    return {
        "id": checkpoint.name,
        "object": "model",
        "created": int(checkpoint.modified),
        "owned_by": "mlxserve",
        "context_length": context_length(checkpoint, settings),
        "thinking_budget": settings.thinking_budget,
        "max_thinking_budget": settings.max_thinking_budget,
        "pace_thinking": settings.pace_thinking,
        **anthropic.model_fields(checkpoint),
    }
