"""Health, status and metrics."""

import os
from dataclasses import asdict
from importlib.metadata import version

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.config.sources import config_contents
from mlxserve.server.client import EngineClient

_VERSION = version("mlxserve")
_THINKING_SETTINGS = {
    "thinking_budget",
    "max_thinking_budget",
    "thinking_seconds",
    "pace_thinking",
    "stop_thinking_when_sure",
}


async def health(http: Request) -> Response:
    state = http.app.state.engine.health
    # The pid lets `service install` tell its own server from another one on the port.
    return JSONResponse({"status": state, "pid": os.getpid()}, 200 if state == "ok" else 503)


async def status(http: Request) -> Response:
    engine: EngineClient = http.app.state.engine
    model = engine.registry.table.default_name
    return JSONResponse(
        {
            "status": engine.health,
            "default_model": model,
            **engine.registry.table.settings_for(model).model_dump(include=_THINKING_SETTINGS),
            "version": _VERSION,
            "config_changed": config_contents() != engine.config_at_start,
            "cache_dir": str(engine.settings.cache_root),
            "prompt_tokens": engine.metrics.prompt_tokens,
            "cached_tokens": engine.metrics.cached_tokens,
            "recent_thoughts": list(map(asdict, engine.metrics.recent_thoughts)),
            "loaded": {name: model.weight_bytes for name, model in engine.status.loaded.items()},
            "drawbacks": {name: model.abilities.drawbacks for name, model in engine.status.loaded.items()},
            "in_use": sorted(engine.idle_timers.in_use),
            "ranks": list(map(asdict, engine.ranks())),
            **_gauges(engine),
        }
    )


async def metrics(http: Request) -> Response:
    engine: EngineClient = http.app.state.engine
    return Response(engine.metrics.exposition(_gauges(engine)), media_type=CONTENT_TYPE_LATEST)


def _gauges(engine: EngineClient) -> dict[str, float]:
    return {
        "active_requests": len(engine.pending),
        "memory_bytes": engine.status.memory_bytes,
        "memory_capacity_bytes": engine.status.capacity_bytes,
        "cache_bytes": engine.status.cache_bytes,
    }
