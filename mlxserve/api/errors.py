"""An error, in the shape that the route's clients expect."""

from starlette.responses import JSONResponse

from mlxserve.core.request import Json
from mlxserve.errors import PromptTooLong, RequestError

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def openai_error(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    details: Json = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    if isinstance(error, PromptTooLong):
        details |= {"n_prompt_tokens": error.tokens, "n_ctx": error.context}
    return {"error": details}


def anthropic_error(error: RequestError) -> Json:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error), "code": error.code}}


def ollama_error(error: RequestError) -> Json:
    """Its clients keep only this one string, so the code is in it."""
    return {"error": f"{error} ({error.code})"}


def error_response(error: RequestError, path: str) -> JSONResponse:
    shape = anthropic_error if path.startswith("/v1/messages") else openai_error
    shape = ollama_error if path.startswith("/api/") else shape
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}}.get(error.status)
    return JSONResponse(shape(error), error.status, headers)
