"""Which app a request is from."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from mlxserve.server import request_log

_MAX_NAME_LENGTH = 60


class BindRequestLog:
    """Middleware that sets `request_log.current`, so that any code can log under the client's name."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._noted: dict[str, None] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"][:100]
        if path.startswith("/v1/models/"):  # `mlxserve run` sends a prompt's first word here
            path = "/v1/models/NAME"
        route = f"{scope['method']} {path}"
        request_log.current.set(request_log.RequestLog(client_name(scope), route, self._noted))
        await self._app(scope, receive, send)


def client_name(scope: Scope) -> str:
    product = Headers(scope=scope).get("user-agent", "").partition(" ")[0][:_MAX_NAME_LENGTH]
    return product.replace("Mozilla/5.0", "A browser")
