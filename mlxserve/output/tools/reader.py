"""Reads tool calls out of a model's text as it is written, by the format's row and the tool's schema."""

import contextlib
import json
from collections.abc import Sequence

from mlxserve.core.request import Tool
from mlxserve.output.tools.call import Call, as_object
from mlxserve.output.tools.formats import Parser, ToolFormat
from mlxserve.output.tools.source import Mismatch, Reading, Source
from mlxserve.thinking.pieces import Channel, Piece

_FENCE = "```"


class ToolSyntax:
    """How one request's calls may be written."""

    def __init__(
        self, tool_format: ToolFormat, tools: Sequence[Tool], *, reads_bare_json: bool = True
    ) -> None:
        self.format = tool_format
        self.tools = {tool.name.encode(errors="replace"): tool for tool in tools}
        self.start = tool_format.start
        self.inline_starts = (tool_format.head.strip(),) if tool_format.may_omit_start else ()
        self.answer_starts = ("{", _FENCE) if reads_bare_json else ()

    def reader(self, *, in_thought: bool = False) -> "CallReader":
        return CallReader(self, in_thought=in_thought)


class CallReader:
    """One call, or several that share their delimiters. Its text begins with whatever marker was seen.

    In a thought, or as bare JSON, calls are only tentative: they must be whole, and together end the turn.
    """

    def __init__(self, syntax: ToolSyntax, *, in_thought: bool) -> None:
        self.is_done = False
        self.length = 0
        """Once it is done, how many bytes were calls."""
        self._tools, self._format = syntax.tools, syntax.format
        self._source = Source()
        self._is_tentative = in_thought
        self._has_start = False
        self._pieces: list[Piece] = []
        self._reading = self._read()

    @property
    def position(self) -> int:
        return self._source.position

    def feed(self, text: bytes) -> list[Piece]:
        self._source.data += text
        self.is_done = next(self._reading, True) is True
        if self._is_tentative and not self.length:
            return []
        pieces = self._pieces.copy()
        self._pieces.clear()
        return pieces

    def finish(self, *, is_cut: bool = False) -> list[Piece]:
        self._source.has_ended, self._source.is_cut = True, is_cut
        return self.feed(b"")

    def _read(self) -> Reading[None]:
        source, tool_format = self._source, self._format
        self._has_start = tool_format.has_header or (yield from source.take(tool_format.start.encode()))
        is_fenced = not self._has_start and (yield from source.take_markup(f"{_FENCE}json", _FENCE))
        is_bare = not self._has_start and (yield from source.peek()) == b"{"
        self._is_tentative |= is_fenced or (is_bare and not tool_format.writes_bare_json)
        with contextlib.suppress(Mismatch):
            yield from self._group()
            if is_fenced:
                yield from source.expect(_FENCE)
            may_have_more = self._is_tentative and self._has_start
            while may_have_more and (yield from source.take_markup(tool_format.start)):
                yield from self._group()
            if self._is_tentative and not ((yield from source.at_end()) and not source.is_cut):
                return
            self._pieces.append((Channel.CALL_END, b""))
            self.length = source.position

    def _group(self) -> Reading[None]:
        return self._calls_of_an_unknown_format() if self._format.parser else self._calls()

    def _calls(self) -> Reading[None]:
        source, tool_format = self._source, self._format
        list_end = "]" if self._has_start and (yield from source.take_markup("[")) else ""
        endings = [ending for ending in (list_end, tool_format.end, tool_format.start) if ending]
        may_go_on = list_end or tool_format.end or tool_format.writes_bare_json
        is_open = yield from self._call()
        while is_open and may_go_on and not (yield from source.sees_markup(*endings)):
            start = source.position
            try:
                yield from source.take_markup(",", ";")
                is_open = yield from self._call()
            except Mismatch:  # what follows is the answer's
                source.position = start
                break
        if is_open:
            yield from source.take_markup(list_end)
            if not (yield from source.take_markup(tool_format.end)):
                yield from source.take_markup("}" + tool_format.end)  # an extra brace changes no value

    def _call(self) -> Reading[bool]:
        call = Call(self._source, self._format, self._tools, self._pieces, has_start=self._has_start)
        return (yield from call.read(may_be_malformed=not self._is_tentative))

    def _calls_of_an_unknown_format(self) -> Reading[None]:
        """Read calls in a format that formats.py does not list, with mlx-lm's parser, once they are whole."""
        source, parser = self._source, self._format.parser
        # JSON is read in any format.
        if not (parser and self._has_start) or (yield from source.sees_markup("{")):
            yield from self._calls()
            return
        if (yield from source.peek()) in b" .,`":  # prose that only mentions the delimiter
            raise Mismatch
        text = yield from self._take_up_to_the_end()
        self._pieces += self._parsed_by(parser, text)

    def _take_up_to_the_end(self) -> Reading[bytes]:
        """The text before the end delimiter, or before the end of the turn in a format that has none."""
        source, end, text = self._source, self._format.end.encode(), bytearray()
        if end:
            is_whole = yield from source.pass_until(end[:1], lambda: source.take(end), text.extend)
        else:
            while byte := (yield from source.peek()):
                text += byte
                source.position += 1
            is_whole = not source.is_cut
        if not is_whole:
            raise Mismatch
        return bytes(text)

    def _parsed_by(self, parser: Parser, text: bytes) -> list[Piece]:
        functions = [tool.as_function() for tool in self._tools.values()]
        pieces = []
        try:
            found = parser(text.decode(errors="replace").strip(), functions)
            for call in found if isinstance(found, list) else [found]:
                arguments = json.dumps(call["arguments"], ensure_ascii=False, allow_nan=False)
                pieces.append((Channel.CALL_NAME, call["name"].encode()))
                pieces.append((Channel.CALL, as_object(arguments.encode())))
        except Exception:  # parsers raise all sorts at text that is not theirs
            raise Mismatch from None
        if not pieces:
            raise Mismatch
        return pieces
