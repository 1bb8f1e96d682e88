"""OpenAI's APIs."""

from starlette.routing import Route

from mlxserve.api.openai import completions, embeddings, models
from mlxserve.api.openai.errors import error_body
from mlxserve.api.openai.responses.request import create_response
from mlxserve.api.openai.responses.store import ResponseStore

__all__ = ["ROUTES", "ResponseStore", "error_body"]

ROUTES = [
    Route("/v1/chat/completions", completions.create_chat, methods=["POST"]),
    Route("/v1/completions", completions.create_text, methods=["POST"]),
    Route("/v1/responses", create_response, methods=["POST"]),
    Route("/v1/embeddings", embeddings.create, methods=["POST"]),
    Route("/v1/models", models.list_all),
    Route("/v1/models/{name:path}", models.retrieve),
]
