"""Reads one call: its name, and its arguments as JSON."""

import json
import logging
import re
from collections.abc import Mapping

from mlxserve.core.request import Tool
from mlxserve.output.tools.formats import Pair, ToolFormat
from mlxserve.output.tools.literals import LiteralReader, quoted, whole_value
from mlxserve.output.tools.pairs import PairReader
from mlxserve.output.tools.parameters import Parameters
from mlxserve.output.tools.source import LONGEST_LABEL, Emit, Mismatch, Reading, Source
from mlxserve.thinking.pieces import Channel, Piece

log = logging.getLogger(__name__)

_IN_A_NAME = re.compile(rb"[^\s<>\"{\[(:]")
_ARGUMENT_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("type", "id")


class Call:
    """A call is committed once it names an offered tool. Its pieces then go out as they are read, even if the
    rest turns out to be malformed.

    A call to another tool goes out only if it is well formed and has its start delimiter.
    """

    def __init__(
        self,
        source: Source,
        tool_format: ToolFormat,
        tools: Mapping[bytes, Tool],
        out: list[Piece],
        *,
        has_start: bool,
    ) -> None:
        self._source, self._format, self._tools, self._out = source, tool_format, tools, out
        self._has_start = has_start
        self._held: list[Piece] = []
        self._name = b""
        self._is_committed = self._has_arguments = self._has_whole_arguments = False
        self._is_python = tool_format.is_python

    def read(self, *, may_be_malformed: bool) -> Reading[bool]:
        """Raises `Mismatch` if this is no call. False if it was malformed and its end delimiter was taken."""
        try:
            is_json = yield from self._source.take_markup("{")
            yield from self._json_members() if is_json else self._marked_call()
        except Mismatch:
            end = self._format.end
            if self._is_committed and may_be_malformed:
                return (yield from self._take_the_rest())
            if not (self._has_whole_arguments and end and (yield from self._source.sees_markup(end))):
                raise
            self._log_mistake()  # the call lacks only its closing markup
        if not self._name or not (self._has_start or self._is_committed):
            raise Mismatch
        self._is_committed = True
        self._emit(b"" if self._has_arguments else b"{}")
        return True

    # As one JSON object

    def _json_members(self, *, is_nested: bool = False) -> Reading[None]:
        """Unknown members are passed over, unless they are all that the call has for arguments."""
        source, early_arguments, unknown = self._source, None, []
        while True:
            key = yield from self._json_key()
            if key == "name" and not self._name:
                self._begin((yield from self._json_string()).strip().encode(errors="replace"))
            elif key == "function" and not (is_nested or self._name):
                yield from source.expect("{")
                yield from self._json_members(is_nested=True)
            elif key in _ARGUMENT_KEYS and not self._name:
                early_arguments = as_object((yield from self._json_text()))
            elif key in _ARGUMENT_KEYS and not self._has_arguments:
                self._commit_if_offered()
                yield from self._json_arguments()
            elif key in _OTHER_KEYS:
                yield from self._json_text()
            elif self._has_start or self._is_committed:
                unknown.append(quoted(key.encode(errors="replace")) + b": " + (yield from self._json_text()))
            else:
                raise Mismatch
            if early_arguments and self._name:
                self._commit_if_offered()
                self._emit(early_arguments)
                early_arguments, self._has_whole_arguments = None, True
            if not (yield from source.take_markup(",")):
                break
        if unknown and self._name and not self._has_arguments:
            self._log_mistake()
            self._emit(b"{" + b", ".join(unknown) + b"}")
            self._has_whole_arguments = True
        yield from source.expect("}")

    def _json_key(self) -> Reading[str]:
        """Take a member's key and its colon. After a mismatch, nothing is taken."""
        start = self._source.position
        try:
            key = yield from self._json_string()
            yield from self._source.expect(":")
        except Mismatch:
            self._source.position = start
            raise
        return key

    def _json_arguments(self) -> Reading[None]:
        source, start = self._source, self._source.position
        if (yield from source.sees_markup("{")):
            yield from self._literals(self._emit).value()
        else:
            try:
                self._emit(as_object((yield from self._json_text())))
            except Mismatch:
                source.position = start
                raise
        self._has_whole_arguments = True

    def _json_text(self) -> Reading[bytes]:
        text = bytearray()
        yield from self._literals(text.extend).value()
        return bytes(text)

    def _json_string(self) -> Reading[str]:
        if self._has_start and (yield from self._source.sees_markup("'")):
            self._is_python = True
        elif not (yield from self._source.sees_markup('"')):
            raise Mismatch
        return str(json.loads((yield from self._json_text()).decode(errors="replace")))

    def _literals(self, emit: Emit) -> LiteralReader:
        return LiteralReader(
            self._source, emit, is_python=self._is_python, string_quote=self._format.string_quote
        )

    # In the format's own markup

    def _marked_call(self) -> Reading[None]:
        source, tool_format = self._source, self._format
        if not tool_format.is_python:
            yield from source.expect(tool_format.head_as_read)
        yield from source.take_markup(tool_format.name_prefix)
        yield from source.skip_blanks()
        self._begin((yield from self._take_name()))
        if tool_format.pair and (yield from source.sees_markup(tool_format.pair.before, tool_format.foot)):
            self._commit_if_offered()
        if tool_format.is_python:
            yield from self._literals(self._emit).keywords()
            return
        if tool_format.json_tags and (yield from source.take_markup(tool_format.json_tags[0])):
            yield from self._json_arguments()
            yield from source.expect(tool_format.json_tags[1])
        elif tool_format.pair:
            yield from self._pairs(tool_format.pair)
        elif not (yield from source.looking_at(self._take_foot())):
            yield from self._json_arguments()
        yield from source.expect(tool_format.foot)

    def _pairs(self, pair: Pair) -> Reading[None]:
        tool = self._tools.get(self._name)
        parameters = Parameters(tool.parameters if tool else {})
        reader = PairReader(self._source, self._emit, pair, parameters, self._take_foot, self._take_last_foot)
        yield from reader.arguments()
        self._has_whole_arguments = True
        if reader.lacked_a_tag:
            self._log_mistake()

    def _take_name(self) -> Reading[bytes]:
        """Take the tool's name and the markup after it. An offered tool's name may hold any character."""
        source, start = self._source, self._source.position
        for name in sorted(self._tools, key=len, reverse=True):
            is_there = (yield from source.take(name)) and not _IN_A_NAME.match((yield from source.peek()))
            if is_there and (yield from self._take_middle()):
                return name
            source.position = start
        name = yield from source.take_while(_IN_A_NAME, LONGEST_LABEL)
        if name and (yield from self._take_middle()):
            return name
        if name in self._tools and ((yield from source.peek()) or not source.is_cut):
            self._begin(name)  # with its start delimiter, this now counts as a malformed call
        raise Mismatch

    def _take_middle(self) -> Reading[bool]:
        if self._format.is_python:
            return (yield from self._source.peek()) == b"("
        if (yield from self._source.take_markup(*self._format.middles_as_read)):
            return True
        return not self._format.foot and (yield from self._sees_arguments())

    def _sees_arguments(self) -> Reading[bool]:
        if (yield from self._source.sees_markup(self._format.pair.before if self._format.pair else "{")):
            return True
        return (yield from self._source.looking_at(self._take_foot()))

    def _take_foot(self) -> Reading[bool]:
        """Whether the call ends here: its foot, if any, and then a delimiter, another call or the end."""
        source, tool_format = self._source, self._format
        has_foot = bool(tool_format.foot) and (yield from source.take_markup(tool_format.foot))
        if has_foot and (not self._has_start or (yield from source.take_markup(tool_format.head))):
            return True
        if (yield from source.take_markup(tool_format.end or tool_format.start, tool_format.start)):
            return True
        return (yield from source.at_end()) and (has_foot or not source.is_cut)

    def _take_last_foot(self) -> Reading[bool]:
        """Take all of a call's closing markup, if the turn ends right after it."""
        is_there = yield from self._source.take_markup(self._format.foot + self._format.end)
        return is_there and (yield from self._source.at_end())

    # What comes of it

    def _take_the_rest(self) -> Reading[bool]:
        """A malformed call's arguments go on as they were written, so that the agent sees the mistake.

        True if another call follows within the same delimiters.
        """
        source, text = self._source, bytearray()
        start, foot, end = (
            part.strip().encode() for part in (self._format.start, self._format.foot, self._format.end)
        )

        def sees_another_call() -> Reading[bool]:
            return self._format.shares_delimiters and (yield from source.sees_markup(self._format.head))

        def take_delimiter() -> Reading[bool]:
            if (yield from sees_another_call()) or (end and (yield from source.take(end))):
                return True
            return (yield from source.looking_at(source.take(start)))

        is_closed = yield from source.pass_until(end[:1] + start[:1], take_delimiter, text.extend)
        if not is_closed and source.is_cut:
            self._emit(b"" if self._has_whole_arguments else bytes(text))
            return False
        self._log_mistake()
        rest = bytes(text).rstrip().removesuffix(foot).rstrip()
        is_only_markup = foot.startswith(rest.strip()) or not rest.strip(b"}], \n")
        if not self._has_arguments:
            self._emit(b"{}" if is_only_markup else rest.lstrip())
        elif not (is_only_markup and self._has_whole_arguments):
            self._emit(rest)
        return (yield from sees_another_call())

    def _log_mistake(self) -> None:
        # Any other name is the model's own text, which the log must not hold.
        name = self._name.decode(errors="replace") if self._name in self._tools else "an unknown tool"
        log.warning("The model wrote a malformed call to %s.", name)

    def _begin(self, name: bytes) -> None:
        if name not in self._tools and not (self._has_start and re.fullmatch(rb"\S+", name)):
            raise Mismatch
        self._name = name
        self._held.append((Channel.CALL_NAME, name))
        if self._has_start:  # without it, this may yet be prose or plain JSON
            self._commit_if_offered()

    def _commit_if_offered(self) -> None:
        self._is_committed = self._name in self._tools
        self._emit(b"")

    def _emit(self, arguments: bytes) -> None:
        if arguments:
            self._has_arguments = True
            self._held.append((Channel.CALL, arguments))
        if self._is_committed:
            self._out += self._held
            self._held.clear()


def as_object(value: bytes) -> bytes:
    """Some models write the arguments' JSON inside a string."""
    if value.startswith(b'"'):
        text = json.loads(value.decode(errors="replace")).encode(errors="replace")
        value = whole_value(text.strip() or b"{}") or b""
    if not value.startswith(b"{"):
        raise Mismatch
    return value
