"""What `run` and `chat` share: their flags, and showing a reply as it streams."""

import re
from typing import TextIO

import click

from mlxserve.cli.client import CONNECTION_FLAGS
from mlxserve.cli.connection import OWN_SERVER_FLAGS
from mlxserve.cli.options import given_flags
from mlxserve.config.settings import Settings
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError

_FIELDS_BY_FLAG = {
    "thinking": "enable_thinking",
    "thinking_budget": "thinking_budget",
    "thinking_seconds": "thinking_seconds",
    "pace_thinking": "pace_thinking",
    "stop_thinking_when_sure": "stop_thinking_when_sure",
    "max_tokens": "max_tokens",
    "temperature": "temperature",
}
FLAGS = ("model", *_FIELDS_BY_FLAG, *OWN_SERVER_FLAGS, *CONNECTION_FLAGS)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

system_option = click.option("--system", default="", metavar="TEXT", help="A system message.")


def request_fields(settings: Settings, model: str) -> Json:
    """Only flags become request fields, since the server applies its own config file and variables."""
    given = {
        field: getattr(settings, flag) for flag, field in _FIELDS_BY_FLAG.items() if flag in given_flags()
    }
    return {"model": model, "reasoning_format": "separate", **given}


def with_system(system: str, messages: list[Json]) -> list[Json]:
    return [{"role": "system", "content": system}, *messages] if system else messages


class StreamedReply:
    def __init__(self, *, thoughts_to: TextIO, answer_to: TextIO) -> None:
        self.message = {"role": "assistant", "content": "", "reasoning_content": ""}
        self.fields: Json = {}
        """The newest value of each field of the chunks, such as the id and the usage."""
        self.was_cut = False
        self._thoughts_to, self._answer_to = thoughts_to, answer_to

    def show(self, chunk: Json) -> None:
        self.fields.update(chunk)
        for choice in chunk["choices"]:
            self.was_cut |= choice["finish_reason"] == "length"
            if thought := choice["delta"].get("reasoning_content"):
                _write(self._thoughts_to, thought, dim=True)
                self.message["reasoning_content"] += thought
            if answer := choice["delta"].get("content"):
                if self.message["reasoning_content"] and not self.message["content"]:
                    _write(self._thoughts_to, "\n\n")
                _write(self._answer_to, answer)
                self.message["content"] += answer

    def check_answered(self) -> None:
        if "usage" not in self.fields:
            raise MlxserveError("The server went away before the reply ended.")
        if not self.message["content"]:
            raise MlxserveError("The reply ended with no answer.")


def _write(stream: TextIO, text: str, *, dim: bool = False) -> None:
    """A terminal would obey control characters, so it gets none. A file or a pipe gets the exact text."""
    if stream.isatty():
        text = _CONTROL_CHARACTERS.sub("", text)
        text = click.style(text, dim=True) if dim else text
    stream.write(text)
    stream.flush()
