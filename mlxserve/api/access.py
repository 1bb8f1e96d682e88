"""Who may talk to the server. Any web page can reach localhost, so Host and Origin are checked."""

import hashlib
import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from mlxserve.api.errors import error_response
from mlxserve.api.transport.sockets import ip_address_of, is_loopback
from mlxserve.config.settings import Settings
from mlxserve.errors import RequestError

_LOCAL_NAMES = ("localhost", "0.0.0.0", "host.docker.internal")
_WEB_SCHEMES = ("http", "https", "ftp", "ipfs", "ipns", "blob", "data", "")


def _host_name(authority: str) -> str:
    try:
        return (urlsplit(f"//{authority}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def _is_local(name: str) -> bool:
    return name in _LOCAL_NAMES or name.endswith(".localhost") or is_loopback(name)


class AccessControl:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = CORSMiddleware(  # only allowed origins get this far
            _KeyCheck(app, settings.key) if settings.key else app,
            allow_origin_regex=".*",
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
        )
        self._hosts = {_host_name(host) or host for host in (settings.host, *settings.allow_host)}
        # With an API key any host name is safe, because a page that uses DNS rebinding does not have the key.
        if settings.api_key:
            self._hosts.add("*")
        self._origins = {origin.lower().rstrip("/") for origin in settings.allow_origin}
        self._beyond_loopback = not is_loopback(settings.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._check(Headers(scope=scope)) if scope["type"] == "http" else None
        app = error_response(error, scope["path"]) if error else self._app
        await app(scope, receive, send)

    def _check(self, headers: Headers) -> RequestError | None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if not self._allows_host(name := _host_name(host)):
            return _forbidden(f"Host {host} is not served. To allow it, add --allow-host {name or host}")
        if origin is not None and not self._allows_origin(origin.lower(), host.lower()):
            return _forbidden(f"Origin {origin} is not served. To allow it, add --allow-origin {origin}")
        return None

    def _allows_host(self, name: str) -> bool:
        # DNS rebinding needs a host name, so a bare IP address is safe if we listen beyond loopback.
        reached_by_address = self._beyond_loopback and ip_address_of(name) is not None
        return _is_local(name) or name in self._hosts or "*" in self._hosts or reached_by_address

    def _allows_origin(self, origin: str, host: str) -> bool:
        scheme, separator, authority = origin.partition("://")
        if origin in self._origins or "*" in self._origins:
            return True
        if scheme in ("http", "https"):
            return _is_local(_host_name(authority)) or authority == host
        # Desktop apps have schemes of their own, which no web page can use. Browser extensions are refused.
        return bool(separator) and scheme not in _WEB_SCHEMES and not scheme.endswith("extension")


class _KeyCheck:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._digest = hashlib.sha256(key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, app = scope["path"], self._app
        is_public = path in ("/", "/health") or path.startswith("/static/")
        if not is_public and not self._has_key(Headers(scope=scope)):
            message = "This server needs its API key, as a bearer token or in x-api-key."
            app = error_response(RequestError(message, code="invalid_api_key", status=401), path)
        await app(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        # Digests have one length, so not even the key's length shows in the time taken.
        digests = [hashlib.sha256(key.encode("latin-1")).digest() for key in offered]
        return any(hmac.compare_digest(digest, self._digest) for digest in digests)


def _forbidden(message: str) -> RequestError:
    return RequestError(message, code="forbidden", status=403)
