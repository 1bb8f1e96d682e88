"""What models there are, as Ollama's clients ask for it."""

import asyncio
import hashlib
import shlex
from datetime import UTC, datetime

from pydantic import AliasChoices, Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.api.listing import listed_checkpoints
from mlxserve.api.schemas.body import Body, read_body
from mlxserve.core.request import Json
from mlxserve.errors import RequestError
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.names import without_tag
from mlxserve.models.summary import capabilities, summarize
from mlxserve.server.client import EngineClient

# Clients gate features on this, and parse it as three integers. Codex wants 0.13.4 or later.
_OLLAMA_VERSION = "0.13.4"
_MAX_NAME_LENGTH = 1024
_NEVER = "2262-01-01T00:00:00+00:00"


class _Named(Body):
    model: str | None = Field(None, validation_alias=AliasChoices("model", "name"))


async def version(_http: Request) -> Response:
    return JSONResponse({"version": _OLLAMA_VERSION})


async def tags(http: Request) -> Response:
    engine: EngineClient = http.app.state.engine
    return JSONResponse({"models": [await _entry(engine, each) for each in await listed_checkpoints(http)]})


async def running(http: Request) -> Response:
    engine: EngineClient = http.app.state.engine
    entries = []
    for loaded in engine.status.loaded.values():
        entry = await _entry(engine, loaded.checkpoint)
        context = entry["details"]["context_length"]
        entries.append(
            entry | {"size_vram": loaded.weight_bytes, "expires_at": _NEVER, "context_length": context}
        )
    return JSONResponse({"models": entries})


async def show(http: Request) -> Response:
    engine: EngineClient = http.app.state.engine
    name = await _model_named(http)
    if encoder := await engine.find_encoder(name):
        entry = await _entry(engine, encoder[0])
    else:
        frontend = await engine.frontend(name)
        entry = await _entry(engine, frontend.model.checkpoint)
        entry["capabilities"] = capabilities(
            thinks=frontend.template.facts.style.declared, sees=frontend.model.vision is not None
        )
    family, context = entry["details"]["family"], entry["details"]["context_length"]
    return JSONResponse(
        {
            "details": entry["details"],
            "modified_at": entry["modified_at"],
            "template": "",
            "parameters": f"num_ctx {context}",
            "model_info": {"general.architecture": family, f"{family}.context_length": context},
            "capabilities": entry["capabilities"],
        }
    )


async def pull(http: Request) -> Response:
    name = await _model_named(http)
    hub_id = shlex.quote(name) if "/" in name else "PUBLISHER/NAME, with a Hugging Face id"
    raise _use_the_terminal("download", f"mlxserve pull {hub_id}")


async def delete(http: Request) -> Response:
    raise _use_the_terminal("delete", f"mlxserve rm {shlex.quote(await _model_named(http) or 'MODEL')}")


def _use_the_terminal(action: str, command: str) -> RequestError:
    return RequestError(
        f"A request cannot {action} a model. In a terminal, run: {command}", code="unsupported_route"
    )


async def _model_named(http: Request) -> str:
    return await read_body(http, _Named, lambda body: without_tag(body.model or "")[:_MAX_NAME_LENGTH])


async def _entry(engine: EngineClient, checkpoint: Checkpoint) -> Json:
    summary = await asyncio.to_thread(summarize, checkpoint, engine.registry.settings_for(checkpoint.name))
    family = str(checkpoint.config.get("model_type", ""))
    return {
        "name": checkpoint.name,
        "model": checkpoint.name,
        "modified_at": datetime.fromtimestamp(int(checkpoint.modified), UTC).isoformat(),
        "size": checkpoint.size,
        "digest": hashlib.sha256(
            f"{checkpoint.name} {checkpoint.size} {checkpoint.modified}".encode()
        ).hexdigest(),
        "details": {
            "parent_model": "",
            "format": "safetensors",
            "family": family,
            "families": [family],
            "parameter_size": "",
            "quantization_level": summary.quantization,
            "context_length": summary.context_length,
        },
        "capabilities": summary.capabilities,
    }
