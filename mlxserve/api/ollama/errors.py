"""An error, as Ollama's clients expect it."""

from mlxserve.core.request import Json
from mlxserve.errors import RequestError


def error_body(error: RequestError) -> Json:
    """Its clients keep only this one string, so the code is in it."""
    return {"error": f"{error} ({error.code})"}
