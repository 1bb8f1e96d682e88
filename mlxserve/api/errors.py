"""Logs an error, and turns it into a response in the shape that the clients of its path expect."""

from mlxserve.api import anthropic, ollama, openai
from mlxserve.api.streaming import ErrorResponse
from mlxserve.errors import RequestError
from mlxserve.server import request_log


def error_response(error: RequestError, path: str) -> ErrorResponse:
    """The path decides the shape, because a request may be refused before it is matched to a route."""
    request_log.current.get().refused(error)
    if path.startswith("/v1/messages"):
        body = anthropic.error_body(error)
    elif path.startswith("/api/"):
        body = ollama.error_body(error)
    else:
        body = openai.error_body(error)
    return ErrorResponse(error, body)
