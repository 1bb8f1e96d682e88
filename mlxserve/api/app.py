"""The routes."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from mlxserve.api import anthropic, listings, ollama, openai, operations, page, requests, responses
from mlxserve.api.guards import Guard
from mlxserve.api.intake import Intake
from mlxserve.api.refusals import refusal
from mlxserve.broker import Broker
from mlxserve.errors import MlxserveError, RequestError, as_request_error
from mlxserve.settings import Settings


def create_app(broker: Broker, settings: Settings) -> Starlette:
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
        middleware=[Middleware(Guard, settings), Middleware(Intake)],
        exception_handlers=dict.fromkeys(
            (MlxserveError, HTTPException, ClientDisconnect, Exception), _refuse
        ),
    )
    app.state.broker = broker
    return app


async def _refuse(http: Request, error: Exception) -> Response:
    path = http.scope["path"]
    if isinstance(error, HTTPException):
        message = f"{http.method} {path}: {error.detail}. Chat is at POST /v1/chat/completions."
        error = RequestError(message, code="unknown_route", status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = RequestError("The body ended early.")
    return refusal(as_request_error(error), path)
