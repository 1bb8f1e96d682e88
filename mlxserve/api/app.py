"""The routes."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from mlxserve.api import listings
from mlxserve.api.anthropic import messages as anthropic
from mlxserve.api.errors import error_response
from mlxserve.api.middleware.access import AccessControl
from mlxserve.api.middleware.body_size import BodySizeLimit
from mlxserve.api.native import page
from mlxserve.api.native import running as requests
from mlxserve.api.native import status as operations
from mlxserve.api.ollama import generation as ollama
from mlxserve.api.openai import completions as openai
from mlxserve.api.openai.responses import request as responses
from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError, RequestError, as_request_error
from mlxserve.server.engine_client import EngineClient


def create_app(engine: EngineClient, settings: Settings) -> Starlette:
    app = Starlette(
        routes=[
            Route("/health", operations.health),
            Route("/metrics", operations.metrics),
            Route("/v1/status", operations.status),
            Route("/", page.index),
            Route("/static/{name}", page.static),
            Route("/v1/requests", requests.running),
            Route("/v1/requests/{id}", requests.cancel, methods=["DELETE"]),
            Route("/v1/requests/{id}/answer-now", requests.answer_now, methods=["POST"]),
            Route("/v1/models", listings.openai_models),
            Route("/v1/models/{name:path}", listings.openai_model),
            Route("/v1/chat/completions", openai.chat_completions, methods=["POST"]),
            Route("/v1/completions", openai.completions, methods=["POST"]),
            Route("/v1/responses", responses.create, methods=["POST"]),
            Route("/v1/messages", anthropic.messages, methods=["POST"]),
            Route("/v1/messages/count_tokens", anthropic.count_tokens, methods=["POST"]),
            Route("/api/chat", ollama.chat, methods=["POST"]),
            Route("/api/generate", ollama.generate, methods=["POST"]),
            Route("/api/show", listings.ollama_show, methods=["POST"]),
            Route("/api/tags", listings.ollama_tags),
            Route("/api/ps", listings.ollama_running),
            Route("/api/version", listings.ollama_version),
        ],
        middleware=[Middleware(AccessControl, settings), Middleware(BodySizeLimit)],
        exception_handlers=dict.fromkeys(
            (MlxserveError, HTTPException, ClientDisconnect, Exception), _refuse
        ),
    )
    app.state.engine = engine
    return app


async def _refuse(http: Request, error: Exception) -> Response:
    path = http.scope["path"]
    if isinstance(error, HTTPException):
        message = f"{http.method} {path}: {error.detail}. Chat is at POST /v1/chat/completions."
        error = RequestError(message, code="unknown_route", status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = RequestError("The body ended early.")
    return error_response(as_request_error(error), path)
