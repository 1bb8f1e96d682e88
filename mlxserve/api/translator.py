"""The interface that each API implements to write a reply, and the pieces that several of them share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, ClassVar

import pydantic_core

from mlxserve.core.events import Event, Finished, TokenLogprob
from mlxserve.core.request import Json
from mlxserve.errors import RequestError
from mlxserve.server.reply import Reply


class Translator(ABC):
    """Writes one reply in one API's format. Methods that return a string return text for the stream."""

    id_prefix: ClassVar[str]
    media_type: ClassVar[str] = "text/event-stream"
    reply_id = ""
    model = ""
    may_inline = True
    """Whether `--reasoning-format inline` applies to this reply."""

    def reports_in_stream(self, error: RequestError) -> bool:
        """Whether a streaming client gets this error as an event, even when it could have an HTTP status."""
        return False

    def opening(self) -> str:
        return ""

    def progress(self, reply: Reply) -> str:
        """The reply's state, if the client asked to follow it."""
        return ""

    @abstractmethod
    def keep_alive(self) -> str: ...

    @abstractmethod
    def stream(self, event: Event) -> str: ...

    @abstractmethod
    def whole(self, end: Finished) -> Json: ...

    @abstractmethod
    def error(self, error: RequestError) -> Json: ...


def to_json(value: Any) -> str:
    """JSON for one line of a stream. It is ASCII, since Python's clients also end a line at U+2028."""
    return pydantic_core.to_json(value, ensure_ascii=True).decode()


def named_event(kind: str, /, **fields: Any) -> str:
    """A server-sent event whose name is repeated as the `type` of its data."""
    return f"event: {kind}\ndata: {to_json({'type': kind, **fields})}\n\n"


def report(end: Finished) -> Json:
    """The fields that mlxserve adds to a finished reply, which are the same on every route."""
    return {"thinking": asdict(end.thinking), "timings": end.timings}


def logprob_entries(logprobs: Sequence[TokenLogprob]) -> list[Json]:
    def entry(token: TokenLogprob) -> Json:
        return {"token": token.text, "logprob": token.logprob or 0.0, "bytes": list(token.piece)}

    return [entry(token) | {"top_logprobs": list(map(entry, token.alternatives))} for token in logprobs]
