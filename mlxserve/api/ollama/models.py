"""What models there are, as Ollama's clients ask for it."""

import hashlib
from datetime import UTC, datetime

from pydantic import AliasChoices, Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.api.schemas.body import Body, read_body
from mlxserve.core.request import Json
from mlxserve.models.checkpoint import Checkpoint
from mlxserve.models.context import context_length

# Clients gate features on this, and parse it as three integers. Codex wants 0.13.4 or later.
_OLLAMA_VERSION = "0.13.4"
_NEVER = "2262-01-01T00:00:00+00:00"


class _Show(Body):
    model: str | None = Field(None, validation_alias=AliasChoices("model", "name"))


async def version(_http: Request) -> Response:
    return JSONResponse({"version": _OLLAMA_VERSION})


async def tags(http: Request) -> Response:
    return JSONResponse({"models": list(map(_entry, await http.app.state.engine.checkpoints()))})


async def running(http: Request) -> Response:
    entries = [
        _entry(loaded.checkpoint)
        | {
            "size_vram": loaded.weight_bytes,
            "expires_at": _NEVER,
            "context_length": context_length(loaded.checkpoint, http.app.state.engine.settings),
        }
        for loaded in http.app.state.engine.status.loaded.values()
    ]
    return JSONResponse({"models": entries})


async def show(http: Request) -> Response:
    frontend = await http.app.state.engine.frontend(await read_body(http, _Show, lambda body: body.model))
    checkpoint = frontend.model.checkpoint
    entry = _entry(checkpoint)
    family, context = entry["details"]["family"], context_length(checkpoint, frontend.model.settings)
    return JSONResponse(
        {
            "details": entry["details"],
            "modified_at": entry["modified_at"],
            "template": "",
            "parameters": f"num_ctx {context}",
            "model_info": {"general.architecture": family, f"{family}.context_length": context},
            "capabilities": ["completion", "tools", *["thinking"] * frontend.template.facts.style.declared],
        }
    )


def _entry(checkpoint: Checkpoint) -> Json:
    family = str(checkpoint.config.get("model_type", ""))
    bits = (checkpoint.config.get("quantization") or {}).get("bits")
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
            "quantization_level": f"Q{bits}" if bits else "",
        },
    }
