"""Anthropic's API."""

from starlette.routing import Route

from mlxserve.api.anthropic import request
from mlxserve.api.anthropic.errors import error_body
from mlxserve.api.anthropic.models import model_fields, page_fields

__all__ = ["ROUTES", "error_body", "model_fields", "page_fields"]

ROUTES = [
    Route("/v1/messages", request.create, methods=["POST"]),
    Route("/v1/messages/count_tokens", request.count_tokens, methods=["POST"]),
]
