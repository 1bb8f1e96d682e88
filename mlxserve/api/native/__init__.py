"""The routes that are mlxserve's own. Their errors have OpenAI's shape."""

from starlette.routing import Route

from mlxserve.api.native import cache, page, running, status

ROUTES = [
    Route("/", page.index),
    Route("/static/{name}", page.static),
    Route("/page/markdown", page.markdown, methods=["POST"]),
    Route("/health", status.health),
    Route("/metrics", status.metrics),
    Route("/v1/status", status.status),
    Route("/v1/cache", cache.clear, methods=["DELETE"]),
    Route("/v1/requests", running.list_all),
    Route("/v1/requests/{id}", running.cancel, methods=["DELETE"]),
    Route("/v1/requests/{id}/answer-now", running.answer_now, methods=["POST"]),
]
