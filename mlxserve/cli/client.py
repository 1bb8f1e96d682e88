"""How the subcommands talk to a running server."""

import json
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import quote

from mlxserve.api.transport.sockets import url_of
from mlxserve.config.settings import Settings
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError, RequestError

CONNECTION_FLAGS = ("host", "port", "api_key")
HEALTH_SECONDS = 5.0
_POLL_SECONDS = 0.1
# No proxy: the user's would get requests that are meant for this machine.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json", "User-Agent": "mlxserve-cli"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}

    @classmethod
    def of(cls, settings: Settings) -> "Client":
        return cls(url_of(settings.host, settings.port), settings.key)

    def health(self) -> Json | None:
        """What /health says, whatever its status code. None if no mlxserve answers."""
        try:
            try:
                answer = json.load(_opener.open(f"{self.url}/health", timeout=HEALTH_SECONDS))
            except urllib.error.HTTPError as error:
                answer = json.load(error)
        except (OSError, ValueError, HTTPException):
            return None
        return answer if isinstance(answer, dict) and "pid" in answer else None

    def call(self, path: str, body: Json | None = None, *, method: str | None = None) -> Any:
        with self._open(path, body, method) as response:
            return json.load(response)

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
            self.call("/api/generate", {"model": model, "keep_alive": 0})
            if model in status["in_use"]:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def stream(self, body: Json) -> Iterator[Json]:
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        with self._open("/v1/chat/completions", body) as response:
            try:
                for line in response:
                    if line.startswith(b"data: {"):
                        chunk = json.loads(line.removeprefix(b"data: "))
                        if "error" in chunk:
                            raise MlxserveError(chunk["error"]["message"])
                        yield chunk
            except (OSError, HTTPException):
                raise MlxserveError(f"The server at {self.url} went away.") from None

    def _open(self, path: str, body: Json | None, method: str | None = None) -> HTTPResponse:
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(self.url + path, data, self._headers, method=method)
            response: HTTPResponse = _opener.open(request)
        except urllib.error.HTTPError as error:
            raise RequestError(_error_message(error, self.url + path), status=error.code) from None
        except (OSError, ValueError, HTTPException):
            raise MlxserveError(f"No server answers at {self.url}. Start one with: mlxserve") from None
        return response


def _error_message(error: urllib.error.HTTPError, url: str) -> str:
    try:
        details = json.load(error)["error"]
        return details if isinstance(details, str) else details["message"]  # Ollama's routes give a string
    except (ValueError, KeyError, TypeError):
        return f"{url} answered {error.code} {error.reason}."
