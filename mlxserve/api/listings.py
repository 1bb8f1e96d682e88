"""What models there are, as each API's clients ask for it."""

import hashlib
from datetime import UTC, datetime

from pydantic import AliasChoices, Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.api.schemas.body import Body, read_body
from mlxserve.config.settings import Settings
from mlxserve.core.request import Json
from mlxserve.models.checkpoint import Checkpoint

# Clients gate features on this, and parse it as three integers. Codex wants 0.13.4 or later.
_OLLAMA_VERSION = "0.13.4"
_NEVER = "2262-01-01T00:00:00+00:00"


class _Show(Body):
    model: str | None = Field(None, validation_alias=AliasChoices("model", "name"))


async def openai_models(http: Request) -> Response:
    engine = http.app.state.engine
    entries = [
        _openai_entry(checkpoint, engine.settings.for_model(checkpoint.name, is_default=index == 0))
        for index, checkpoint in enumerate(await engine.checkpoints())
    ]
    ends = {"first_id": entries[0]["id"], "last_id": entries[-1]["id"], "has_more": False} if entries else {}
    return JSONResponse({"object": "list", "data": entries, **ends})


async def openai_model(http: Request) -> Response:
    frontend = await http.app.state.engine.frontend(http.path_params["name"])
    return JSONResponse(_openai_entry(frontend.model.checkpoint, frontend.model.settings))


async def ollama_version(_http: Request) -> Response:
    return JSONResponse({"version": _OLLAMA_VERSION})


async def ollama_tags(http: Request) -> Response:
    return JSONResponse({"models": list(map(_ollama_entry, await http.app.state.engine.checkpoints()))})


async def ollama_running(http: Request) -> Response:
    entries = [
        _ollama_entry(loaded.checkpoint)
        | {
            "size_vram": loaded.weight_bytes,
            "expires_at": _NEVER,
            "context_length": loaded.checkpoint.context_length,
        }
        for loaded in http.app.state.engine.status.loaded.values()
    ]
    return JSONResponse({"models": entries})


async def ollama_show(http: Request) -> Response:
    frontend = await http.app.state.engine.frontend(await read_body(http, _Show, lambda body: body.model))
    checkpoint = frontend.model.checkpoint
    entry = _ollama_entry(checkpoint)
    family, context = entry["details"]["family"], checkpoint.context_length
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


def _openai_entry(checkpoint: Checkpoint, settings: Settings) -> Json:
    """With the fields of Anthropic's listing too, which has the same path."""
    return {
        "id": checkpoint.name,
        "object": "model",
        "created": int(checkpoint.modified),
        "owned_by": "mlxserve",
        "context_length": checkpoint.context_length,
        "thinking_budget": settings.thinking_budget,
        "type": "model",
        "display_name": checkpoint.name,
        "created_at": _timestamp(checkpoint),
        "lifecycle": "active",
    }


def _ollama_entry(checkpoint: Checkpoint) -> Json:
    family = str(checkpoint.config.get("model_type", ""))
    bits = (checkpoint.config.get("quantization") or {}).get("bits")
    return {
        "name": checkpoint.name,
        "model": checkpoint.name,
        "modified_at": _timestamp(checkpoint),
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


def _timestamp(checkpoint: Checkpoint) -> str:
    return datetime.fromtimestamp(int(checkpoint.modified), UTC).isoformat()
