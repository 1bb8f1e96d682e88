"""The application: every protocol's routes, behind the middleware that they share."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from mlxserve.api import anthropic, native, ollama, openai, rerank
from mlxserve.api.access import AccessControl
from mlxserve.api.client_name import BindRequestLog
from mlxserve.api.errors import error_response
from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError, RequestError, as_request_error
from mlxserve.server.client import EngineClient


def create_app(engine: EngineClient, settings: Settings) -> Starlette:
    app = Starlette(
        routes=[*native.ROUTES, *openai.ROUTES, *anthropic.ROUTES, *ollama.ROUTES, *rerank.ROUTES],
        middleware=[Middleware(BindRequestLog), Middleware(AccessControl, settings)],
        exception_handlers=dict.fromkeys(
            (MlxserveError, HTTPException, ClientDisconnect, Exception), _handle_error
        ),
    )
    app.state.engine = engine
    app.state.responses = openai.ResponseStore()
    return app


async def _handle_error(http: Request, error: Exception) -> Response:
    path = http.scope["path"]
    if isinstance(error, HTTPException):
        message = f"{http.method} {path}: {error.detail}. Chat is at POST /v1/chat/completions."
        error = RequestError(message, code="unknown_route", status=error.status_code)
    elif isinstance(error, ClientDisconnect):
        error = RequestError("The body ended early.")
    return error_response(as_request_error(error), path)
