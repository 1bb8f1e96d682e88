"""How the subcommands talk to a running server."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import httpx2

from mlxserve.api.transport.sockets import url_of
from mlxserve.config.settings import Settings
from mlxserve.core.request import Json
from mlxserve.errors import BudgetTooLarge, MlxserveError, RequestError

CONNECTION_FLAGS = ("host", "port", "api_key")
HEALTH_SECONDS = 5.0
_POLL_SECONDS = 0.1
_JSON = {"Content-Type": "application/json"}


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        headers = {b"User-Agent": b"mlxserve-cli"}
        if api_key:
            headers[b"Authorization"] = f"Bearer {api_key}".encode()
        # The environment's proxy would get requests that are meant for this machine.
        self._http = httpx2.Client(
            headers=headers, timeout=None, limits=httpx2.Limits(max_keepalive_connections=0), trust_env=False
        )

    @classmethod
    def of(cls, settings: Settings) -> "Client":
        return cls(url_of(settings.host, settings.port), settings.key)

    def health(self) -> Json | None:
        """What /health says, whatever its status code. None if no mlxserve answers."""
        try:
            answer = self._http.get(f"{self.url}/health", timeout=HEALTH_SECONDS).json()
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError):
            return None
        return answer if isinstance(answer, dict) and "pid" in answer else None

    def call(self, path: str, body: Json | None = None, *, method: str | None = None) -> Any:
        with self._open(path, body, method) as response:
            return json.loads(response.read())

    def loaded_models(self) -> list[str]:
        return list(self.call("/v1/status")["loaded"])

    def load(self, model: str) -> None:
        self.call("/api/generate", {"model": model})

    def model(self, name: str) -> Json:
        """The server's entry for what it takes this name to mean."""
        entry: Json = self.call(f"/v1/models/{quote(name, safe='')}")
        return entry

    def unload(self, model: str) -> bool:
        """Waits until it is unloaded. False if a request uses it or waits for it: then it unloads later."""
        while model in (status := self.call("/v1/status"))["loaded"] or model in status["in_use"]:
            # Ask in every round, since a request that came in between would have cancelled the unloading.
            try:
                self.call("/api/generate", {"model": model, "keep_alive": 0})
            except RequestError:
                if model in self.loaded_models():  # or else it has just left, and its files are gone
                    raise
            if model in status["in_use"]:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def stream(self, body: Json) -> Iterator[Json]:
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        with self._open("/v1/chat/completions", body) as response:
            for event in httpx2.EventSource(response):
                if event.data.startswith("{"):
                    chunk = json.loads(event.data)
                    if "error" in chunk:
                        raise MlxserveError(chunk["error"]["message"])
                    yield chunk

    @contextlib.contextmanager
    def _open(self, path: str, body: Json | None, method: str | None = None) -> Iterator[httpx2.Response]:
        method, content = (
            method or ("GET" if body is None else "POST"),
            None if body is None else json.dumps(body),
        )
        try:
            with self._http.stream(method, self.url + path, content=content, headers=_JSON) as response:
                if not response.is_success:
                    raise _refusal(response)
                yield response
        except (httpx2.ConnectError, httpx2.UnsupportedProtocol, httpx2.InvalidURL):
            raise MlxserveError(f"No server answers at {self.url}. Start one with: mlxserve") from None
        except httpx2.HTTPError:
            raise MlxserveError(f"The server at {self.url} went away.") from None


def _refusal(response: httpx2.Response) -> RequestError:
    status = response.status_code
    try:
        details = json.loads(response.read())["error"]
        if isinstance(details, str):  # on Ollama's routes
            return RequestError(details, status=status)
        if "least_max_tokens" in details:
            return BudgetTooLarge(details["message"], details["least_max_tokens"])
        return RequestError(details["message"], status=status)
    except (ValueError, KeyError, TypeError):
        return RequestError(f"{response.url} answered {status} {response.reason_phrase}.", status=status)
