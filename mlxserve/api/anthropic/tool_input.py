"""A call's arguments as `input_json_delta` pieces, which must add up to an object whatever the model wrote.

Given broken JSON, Anthropic's SDK either raises or quietly keeps the part before the mistake.
"""

import json
import re

from mlxserve.api.schemas.tools import arguments_as_object
from mlxserve.core.request import ToolCall

_ESCAPE = (
    r'\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
)
_CHARACTERS = rf'(?:[^"\\\x00-\x1f]|{_ESCAPE})*+'
_BLANKS = r"[ \t\r\n]*+"
_SCALAR = r"(?:-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][+-]?[0-9]++)?|true|false|null)(?=[ \t\r\n,\]}])"

_OPENING = re.compile(rf"{_BLANKS}\{{")
_TEXT = re.compile(rf'{_CHARACTERS}(?P<end>")?')
_END = re.compile(rf"{_BLANKS}(?P<end>[\]}}])")
_ITEM = re.compile(
    rf'{_BLANKS}(?P<comma>,{_BLANKS})?(?:(?P<key>"{_CHARACTERS}"){_BLANKS}:{_BLANKS})?'
    rf'(?:(?P<start>["\[{{])|{_SCALAR})'
)
_LONGEST_RETRIED = 256
_CLOSERS = {'"': '"', "[": "]", "{": "}"}


class ToolInputStream:
    """Passes on only as much JSON as could still be made valid by closing its open strings and brackets."""

    def __init__(self) -> None:
        self._sent: list[str] = []
        self._unsent = ""
        self._retry_at_length = 0
        self._closers: list[str] = []
        self._needs_comma = False
        self._keys: list[str] = []

    def feed(self, text: str) -> str:
        text, position = self._unsent + text, 0
        if len(text) < self._retry_at_length:
            self._unsent = text
            return ""
        while (step := self._step(text, position)) and step.end() > position:
            position = step.end()
        self._sent.append(text[:position])
        self._unsent = text[position:]
        # Text that never becomes sendable, such as an endless key, would be scanned again for each token. So
        # once it is long, wait until it has doubled.
        self._retry_at_length = 2 * len(self._unsent) if len(self._unsent) > _LONGEST_RETRIED else 0
        return text[:position]

    def finish(self, *, is_cut: bool) -> str:
        """The text that ends the arguments.

        A call that the token limit cut stays open, as in Anthropic's API.
        """
        call = ToolCall("", "", "".join(self._sent) + self._unsent)
        if call.is_whole:
            return self._unsent
        if is_cut:
            return ""
        # The JSON is broken. Repeat each key that was sent with a null value: the last of two equal keys
        # wins, so no tool runs on a value that is only half written.
        members = json.dumps(dict.fromkeys(self._keys) | arguments_as_object(call), ensure_ascii=False)
        if not self._closers:
            return members
        return "".join(reversed(self._closers[1:])) + (", " if self._keys else "") + members[1:]

    def _step(self, text: str, position: int) -> re.Match[str] | None:
        if not self._closers:
            if match := _OPENING.match(text, position):
                self._open("{")
            return match
        closer = self._closers[-1]
        if closer == '"':
            if (match := _TEXT.match(text, position)) and match["end"]:
                self._close()
            return match
        if match := _END.match(text, position):
            # The outermost brace is held back, because text after it would make the JSON invalid.
            if match["end"] != closer or len(self._closers) == 1:
                return None
            self._close()
            return match
        return self._item(_ITEM.match(text, position), in_object=closer == "}")

    def _item(self, match: re.Match[str] | None, *, in_object: bool) -> re.Match[str] | None:
        if not match or bool(match["comma"]) != self._needs_comma or bool(match["key"]) != in_object:
            return None
        if len(self._closers) == 1:
            self._keys.append(json.loads(match["key"]))
        self._needs_comma = True
        if match["start"]:
            self._open(match["start"])
        return match

    def _open(self, start: str) -> None:
        self._closers.append(_CLOSERS[start])
        self._needs_comma = False

    def _close(self) -> None:
        self._closers.pop()
        self._needs_comma = True
