"""An error, as Ollama's clients expect it."""

from mlxserve.core.request import Json
from mlxserve.errors import RequestError


def error_body(error: RequestError) -> Json:
    """Ollama's clients keep only this one string, so the error's code is part of it."""
    return {"error": f"{error} ({error.code})"}
