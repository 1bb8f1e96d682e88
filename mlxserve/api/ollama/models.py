"""What models there are, as Ollama's clients ask for it."""

import asyncio
import contextlib
import hashlib
import math
import shlex
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from pydantic import AliasChoices, Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.api.schemas.body import Body, read_body
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError, RequestError
from mlxserve.models.matching import without_tag
from mlxserve.models.names import Entry
from mlxserve.server.client import EngineClient
from mlxserve.server.frontend import Frontend

# Clients gate features on this, and parse it as three integers. Codex wants 0.13.4 or later.
_OLLAMA_VERSION = "0.13.4"
_MAX_NAME_LENGTH = 1024
_INSERTING_TEMPLATE = "{{ .Prompt }}{{ .Suffix }}"  # Continue sends a suffix only if it finds one here
_NEVER = "2262-01-01T00:00:00+00:00"


class _Named(Body):
    model: str | None = Field(None, validation_alias=AliasChoices("model", "name"))


async def version(_http: Request) -> Response:
    return JSONResponse({"version": _OLLAMA_VERSION})


async def tags(http: Request) -> Response:
    engine: EngineClient = http.app.state.engine
    entries = await engine.entries()
    return JSONResponse({"models": await asyncio.to_thread(lambda: list(map(_fields, entries)))})


async def running(http: Request) -> Response:
    engine: EngineClient = http.app.state.engine
    models = []
    for name, loaded in engine.status.loaded.items():
        seconds = engine.idle_timers.seconds_left(name)
        expires_at = (
            _NEVER if seconds == math.inf else (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()
        )
        fields = await asyncio.to_thread(_fields, Entry(name, loaded.model.spec))
        context = fields["details"]["context_length"]
        models.append(
            fields | {"size_vram": loaded.weight_bytes, "expires_at": expires_at, "context_length": context}
        )
    return JSONResponse({"models": models})


async def show(http: Request) -> Response:
    engine: EngineClient = http.app.state.engine
    entry = await engine.resolve(await _model_named(http))
    frontend = await _frontend_if_it_opens(entry, engine)
    if frontend and entry.model.task == "chat":  # a template's text may not show that it thinks
        entry = replace(
            entry, model=replace(entry.model, seems_to_think=frontend.template.facts.style.declared)
        )
    spec, fields = entry.model, await asyncio.to_thread(_fields, entry)
    inserts = bool(frontend and frontend.infill)
    family, context = fields["details"]["family"], fields["details"]["context_length"]
    width = spec.encoder.dimensions if spec.encoder else spec.checkpoint.text_config.get("hidden_size")
    facts = {"context_length": context} | ({"embedding_length": width} if width else {})
    return JSONResponse(
        {
            "details": fields["details"],
            "modified_at": fields["modified_at"],
            "template": _INSERTING_TEMPLATE if inserts else "",
            "parameters": f"num_ctx {context}",
            "model_info": {"general.architecture": family} | {f"{family}.{key}": facts[key] for key in facts},
            "capabilities": fields["capabilities"] + ["insert"] * inserts,
            **({"system": entry.preset.system} if entry.preset and entry.preset.system else {}),
        }
    )


async def pull(http: Request) -> Response:
    """Apps pull a model before they use it, so one that is here already succeeds."""
    name = await _model_named(http)
    try:
        await http.app.state.engine.resolve(name)
    except RequestError as error:
        if error.code != "model_not_found":
            raise
        raise _use_the_terminal("download", f"mlxserve pull {shlex.quote(name)}") from None
    return Response('{"status": "success"}\n', media_type="application/json")  # a stream of one line too


async def delete(http: Request) -> Response:
    raise _use_the_terminal("delete", f"mlxserve rm {shlex.quote(await _model_named(http) or 'MODEL')}")


async def create(http: Request) -> Response:
    raise RequestError(
        "A request cannot create a model. Write a [presets.NAME] section in the config file instead.",
        code="unsupported_route",
    )


def _use_the_terminal(action: str, command: str) -> RequestError:
    return RequestError(
        f"A request cannot {action} a model. In a terminal, run: {command}", code="unsupported_route"
    )


async def _model_named(http: Request) -> str:
    return await read_body(http, _Named, lambda body: without_tag(body.model or "")[:_MAX_NAME_LENGTH])


async def _frontend_if_it_opens(entry: Entry, engine: EngineClient) -> Frontend | None:
    """An app loses its whole list if one model fails here."""
    if not entry.model.encoder:
        with contextlib.suppress(MlxserveError):
            return await engine.frontend(entry)
    return None


def _fields(entry: Entry) -> Json:
    spec, checkpoint = entry.spec, entry.model.checkpoint
    family = str(checkpoint.config.get("model_type", ""))
    return {
        "name": entry.name,
        "model": entry.name,
        "modified_at": datetime.fromtimestamp(int(checkpoint.modified), UTC).isoformat(),
        "size": checkpoint.size,
        "digest": hashlib.sha256(
            f"{entry.name} {checkpoint.size} {checkpoint.modified}".encode()
        ).hexdigest(),
        "details": {
            "parent_model": "" if entry.name == spec.name else spec.name,
            "format": "safetensors",
            "family": family,
            "families": [family],
            "parameter_size": "",
            "quantization_level": spec.quantization,
            "context_length": spec.context_length,
        },
        "capabilities": spec.capabilities,
    }
