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
    """The notes that were already logged, oldest first. All requests to one server share this."""

    def refused(self, error: RequestError) -> None:
        line = f"Refused {self.route} from {client_label(self.client)}: {error.status} {error.code}: {error}"
        log.log(logging.ERROR if error.status >= 500 else logging.WARNING, "%s", _as_one_line(line))

    def note_once(self, note: str, level: int) -> None:
        """Log a note only the first time, for something that an app does in every request."""
        note = _as_one_line(note)
        if note not in self.noted:
            self.noted[note] = None
            log.log(level, "%s (first from %s)", note, client_label(self.client))
        if len(self.noted) > _MAX_NOTES_REMEMBERED:
            self.noted.pop(next(iter(self.noted)), None)


current: ContextVar[RequestLog] = ContextVar("request_log")


def note_once(note: str, level: int = logging.INFO) -> None:
    current.get(RequestLog()).note_once(note, level)


def client_label(client: str) -> str:
    return _as_one_line(client) or "an unnamed client"


def _as_one_line(text: str) -> str:
    """The text may quote the client, who must not be able to forge a log line or control a terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text[:_MAX_LINE_LENGTH])
