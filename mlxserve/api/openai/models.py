"""What models there are, as OpenAI's clients ask for it."""

import asyncio

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.api import anthropic
from mlxserve.api.listing import listed_checkpoints
from mlxserve.config.settings import Settings
from mlxserve.core.request import Json
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.context import context_length
from mlxserve.models.encoders.spec import max_tokens
from mlxserve.models.encoders.task import task_of
from mlxserve.models.summary import sees


async def list_all(http: Request) -> Response:
    engine = http.app.state.engine
    found = [(each, engine.registry.settings_for(each.name)) for each in await listed_checkpoints(http)]
    entries = await asyncio.to_thread(lambda: [_entry(*pair) for pair in found])
    return JSONResponse({"object": "list", "data": entries, **anthropic.page_fields(entries)})


async def retrieve(http: Request) -> Response:
    engine, name = http.app.state.engine, http.path_params["name"]
    encoder = await engine.find_encoder(name)
    checkpoint = encoder[0] if encoder else (await engine.frontend(name)).model.checkpoint
    settings = engine.registry.settings_for(checkpoint.name)
    return JSONResponse(await asyncio.to_thread(_entry, checkpoint, settings))


def _entry(checkpoint: Checkpoint, settings: Settings) -> Json:
    entry = {
        "id": checkpoint.name,
        "object": "model",
        "created": int(checkpoint.modified),
        "owned_by": "mlxserve",
        **anthropic.model_fields(checkpoint),
    }
    if task := task_of(checkpoint, settings):
        return entry | {"task": task, "context_length": max_tokens(checkpoint)}
    return entry | {
        "task": "chat",
        "context_length": context_length(checkpoint, settings),
        "vision": sees(checkpoint, settings),
        "thinking_budget": settings.thinking_budget,
        "max_thinking_budget": settings.max_thinking_budget,
        "pace_thinking": settings.pace_thinking,
    }
