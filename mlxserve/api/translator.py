"""The interface that each API implements to write a reply, and the pieces that several of them share."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any, ClassVar

import pydantic_core

from mlxserve.core.events import Event, Finished, TokenLogprob
from mlxserve.core.request import Json
from mlxserve.errors import RequestError
from mlxserve.server.reply import Reply


class Translator(ABC):
    """Writes one reply in one API's format, as chunks. A whole reply is those chunks, collected."""

    id_prefix: ClassVar[str]
    media_type: ClassVar[str] = "text/event-stream"
    last_line: ClassVar[str] = ""
    reply_id = ""
    model = ""
    may_inline = True
    """Whether `--reasoning-format inline` applies to this reply."""

    def reports_in_stream(self, error: RequestError) -> bool:
        """Whether a streaming client gets this error as an event, even when it could have an HTTP status."""
        return False

    def opening(self) -> list[Json]:
        return []

    def progress(self, reply: Reply) -> list[Json]:
        """The reply's state, if the client asked to follow it."""
        return []

    def line(self, chunk: Json) -> str:
        """A chunk as text for the stream: a server-sent event that is named for its type."""
        return f"event: {chunk['type']}\ndata: {to_json(chunk)}\n\n"

    @abstractmethod
    def keep_alive(self) -> str: ...

    @abstractmethod
    def chunks(self, event: Event) -> list[Json]: ...

    @abstractmethod
    def collect(self, chunks: list[Json]) -> Json: ...

    @abstractmethod
    def error(self, error: RequestError) -> Json: ...


def to_json(value: Any) -> str:
    """JSON for one line of a stream. It is ASCII, since Python's clients also end a line at U+2028."""
    return pydantic_core.to_json(value, ensure_ascii=True).decode()


def joined_chunks(chunks: Iterable[Json], *texts: str) -> Json:
    """Lists and the fields named in `texts` are concatenated. Any other field has its last value."""
    columns = defaultdict(list)
    for chunk in chunks:
        for key, value in chunk.items():
            columns[key].append(value)
    return {key: _joined_values(key, values, texts) for key, values in columns.items()}


def _joined_values(key: str, values: list[Any], texts: tuple[str, ...]) -> Any:
    match values := [value for value in values if value is not None]:
        case [dict(), _, *_]:
            return joined_chunks(values, *texts)
        case [list(), *_]:
            return [item for value in values for item in value]
        case [str(), *_] if key in texts:
            return "".join(values)
    return values[-1] if values else None


def report(end: Finished) -> Json:
    """The fields that mlxserve adds to a finished reply, which are the same on every route."""
    return {"thinking": asdict(end.thinking), "timings": end.timings}


def logprob_entries(logprobs: Sequence[TokenLogprob]) -> list[Json]:
    def entry(token: TokenLogprob) -> Json:
        return {"token": token.text, "logprob": token.logprob or 0.0, "bytes": list(token.piece)}

    return [entry(token) | {"top_logprobs": list(map(entry, token.alternatives))} for token in logprobs]
