"""Ollama's API."""

from starlette.routing import Route

from mlxserve.api.ollama import embeddings, generation, models
from mlxserve.api.ollama.errors import error_body

__all__ = ["ROUTES", "error_body"]

ROUTES = [
    Route("/api/chat", generation.chat, methods=["POST"]),
    Route("/api/generate", generation.generate, methods=["POST"]),
    Route("/api/embed", embeddings.embed, methods=["POST"]),
    Route("/api/embeddings", embeddings.older_embeddings, methods=["POST"]),
    Route("/api/show", models.show, methods=["POST"]),
    Route("/api/pull", models.pull, methods=["POST"]),
    Route("/api/create", models.create, methods=["POST"]),
    Route("/api/delete", models.delete, methods=["DELETE"]),
    Route("/api/tags", models.tags),
    Route("/api/ps", models.running),
    Route("/api/version", models.version),
]
