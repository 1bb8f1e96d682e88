"""Log lines about the request that is being served. Each names the client that sent it."""

import logging
from contextvars import ContextVar
from dataclasses import dataclass, field

from mlxserve.errors import RequestError

log = logging.getLogger(__name__)

_MAX_LINE_LENGTH = 400
_MAX_NOTES_REMEMBERED = 1000


@dataclass(frozen=True)
class RequestLog:
    client: str = ""
    route: str = ""
    noted: dict[str, None] = field(default_factory=dict)
    """What has been said once, oldest first. A server's requests share it."""

    def refused(self, error: RequestError) -> None:
        line = f"Refused {self.route} from {client_label(self.client)}: {error.status} {error.code}: {error}"
        log.log(logging.ERROR if error.status >= 500 else logging.WARNING, "%s", _as_one_line(line))

    def note_once(self, note: str) -> None:
        """For what an app does in every request, and would fill the log with."""
        note = _as_one_line(note)
        if note not in self.noted:
            self.noted[note] = None
            log.info("%s (first from %s)", note, client_label(self.client))
        if len(self.noted) > _MAX_NOTES_REMEMBERED:
            self.noted.pop(next(iter(self.noted)), None)


current: ContextVar[RequestLog] = ContextVar("request_log")


def note_once(note: str) -> None:
    current.get(RequestLog()).note_once(note)


def client_label(client: str) -> str:
    return _as_one_line(client) or "an unnamed client"


def _as_one_line(text: str) -> str:
    """Parts of it are the client's words, which must not start a line of their own or drive a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text[:_MAX_LINE_LENGTH])
