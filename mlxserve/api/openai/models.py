"""What models there are, as OpenAI's clients ask for it."""

import asyncio

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.api import anthropic
from mlxserve.api.openai.errors import error_body
from mlxserve.api.streaming import ErrorResponse
from mlxserve.core.request import Json
from mlxserve.errors import RequestError
from mlxserve.models.names import Entry
from mlxserve.server.client import EngineClient


async def list_all(http: Request) -> Response:
    """Apps offer every entry as a chat model, so the other kinds come only with ?task=all."""
    engine: EngineClient = http.app.state.engine
    if (task := http.query_params.get("task", "chat")) not in ("chat", "all"):
        raise RequestError("task must be chat or all.", param="task")
    default = engine.registry.table.default_name
    entries = [
        each
        for each in await engine.entries()
        if task in ("all", each.model.task) or each.model.name == default
    ]
    data = await asyncio.to_thread(lambda: list(map(_fields, entries)))
    return JSONResponse({"object": "list", "data": data, **anthropic.page_fields(data)})


async def retrieve(http: Request) -> Response:
    try:
        entry = await http.app.state.engine.resolve(http.path_params["name"])
    except RequestError as error:  # not logged: `mlxserve run` asks this about a prompt's first word
        return ErrorResponse(error, error_body(error))
    return JSONResponse(await asyncio.to_thread(_fields, entry))


def _fields(entry: Entry) -> Json:
    spec = entry.spec
    fields = {
        "id": entry.name,
        "object": "model",
        "created": int(spec.checkpoint.modified),
        "owned_by": "mlxserve",
        "root": spec.name,
        **anthropic.model_fields(entry.name, spec.checkpoint.modified),
        "task": spec.task,
        "context_length": spec.context_length,
    }
    if spec.encoder:
        return fields
    thinking = spec.settings.model_dump(
        include={"thinking_budget", "max_thinking_budget", "pace_thinking", "stop_thinking_when_sure"}
    )
    return fields | {"vision": spec.sees, "is_preset": entry.preset is not None, **thinking}
