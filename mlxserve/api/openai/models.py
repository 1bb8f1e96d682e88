"""What models there are, as OpenAI's clients ask for it."""

import asyncio

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.api import anthropic
from mlxserve.config.settings import Settings
from mlxserve.core.request import Json
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.context import context_length
from mlxserve.models.summary import sees


async def list_all(http: Request) -> Response:
    engine = http.app.state.engine
    found = [(each, engine.registry.settings_for(each.name)) for each in await engine.checkpoints()]
    entries = await asyncio.to_thread(lambda: [_entry(*pair) for pair in found])
    return JSONResponse({"object": "list", "data": entries, **anthropic.page_fields(entries)})


async def retrieve(http: Request) -> Response:
    frontend = await http.app.state.engine.frontend(http.path_params["name"])
    return JSONResponse(await asyncio.to_thread(_entry, frontend.model.checkpoint, frontend.model.settings))


def _entry(checkpoint: Checkpoint, settings: Settings) -> Json:
    return {
        "id": checkpoint.name,
        "object": "model",
        "created": int(checkpoint.modified),
        "owned_by": "mlxserve",
        "context_length": context_length(checkpoint, settings),
        "vision": sees(checkpoint, settings),
        "thinking_budget": settings.thinking_budget,
        "max_thinking_budget": settings.max_thinking_budget,
        "pace_thinking": settings.pace_thinking,
        **anthropic.model_fields(checkpoint),
    }
