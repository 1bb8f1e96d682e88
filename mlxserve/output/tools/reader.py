"""Reads tool calls out of a model's text."""

import contextlib
import json
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import pydantic_core
import regex  # for its partial matches

from mlxserve.core.request import Tool, ToolCall
from mlxserve.output.tools.formats import ToolFormat

_LONGEST_GAP = 16
_GAP = rf"\s{{0,{_LONGEST_GAP}}}+"
_decoder = json.JSONDecoder(strict=False)  # models put raw newlines in strings


class CallReader:
    def __init__(self, tool_format: ToolFormat, tools: Sequence[Tool]) -> None:
        self.start, self.end, self.bare_starts = tool_format.start, tool_format.end, tool_format.bare_starts
        self._format, self._parser = tool_format, tool_format.parser
        self._tools = [tool.as_function() for tool in tools]
        self._names = {tool.name for tool in tools}
        head, middle, foot = map(_loosely, (tool_format.head, tool_format.middle, tool_format.foot))
        opening = rf"{head}([^\s<>\"{{\[]+?){middle}"
        arguments = r"\{.*"
        if tool_format.pair:
            before, between, after = tool_format.pair
            closer = regex.escape(after.strip())
            arguments = rf"(?:{_loosely(before)}[^<>\"\n]+{_loosely(between)}(?>.*?{closer}){_GAP})*+"
        self._opening, self._closing = regex.compile(opening + r"(?=\{)"), regex.compile(foot)
        self._paired = regex.compile(
            rf"{opening}{arguments}{foot}" + ("" if tool_format.foot else "$"), regex.DOTALL
        )
        self._unfinished = regex.compile(
            rf"(?:{opening}{arguments}{foot}){'+' if tool_format.foot else ''}", regex.DOTALL
        )

    def read(self, text: str) -> tuple[list[ToolCall], str]:
        """The calls at the start of `text`, delimiters included, and whatever is left that is no call."""
        if self._format.header_pattern:
            header = regex.search(self._format.header_pattern, text, regex.DOTALL)
            calls = _attempt(lambda: {"name": header[1], "arguments": text[header.end() :]}) if header else []
            return calls, "" if calls else text
        calls, rest = [], text.removeprefix(self.start).removesuffix(self.end)
        while rest.strip() and (found := self._read_one(rest, is_closed=text.endswith(self.end))):
            calls, rest = calls + found[0], rest[found[1] :]
        is_bare = not text.startswith(self.start)
        if not calls or (is_bare and any(call.name not in self._names for call in calls)):
            return [], text
        return calls, rest if rest.strip() else ""

    def is_call(self, text: bytes) -> bool:
        calls, rest = self.read(text.decode(errors="replace"))
        return bool(calls) and not rest

    def may_become_call(self, text: bytes) -> bool:
        body = text.decode(errors="ignore").removeprefix(self.start)
        body = body.removesuffix(self.end) if self.end else body
        if not body.strip():
            return len(body) <= _LONGEST_GAP
        if self._format.native_head is not None:  # a syntax that only its parser knows
            return not regex.match(r"[ .,`]", body) and body.startswith(self._format.native_head[: len(body)])
        is_json = self._format.head.lstrip().startswith(("{", "["))
        if not self._format.pair and is_json and not _begins_json(body):
            return False
        return bool(self._unfinished.fullmatch(body, partial=True))

    def _read_one(self, text: str, *, is_closed: bool) -> tuple[list[ToolCall], int] | None:
        """mlx-lm's parsers pass over what they do not understand, so each gets exactly one whole call."""
        start = len(text) - len(text.lstrip(" \t\r\n;,"))
        with contextlib.suppress(ValueError, RecursionError):
            value, end = _decoder.raw_decode(text, start)
            if calls := _attempt(lambda: value):
                return calls, end
        if not self._format.pair and (opening := self._opening.match(text)):
            with contextlib.suppress(ValueError, RecursionError):
                arguments, end = _decoder.raw_decode(text, opening.end())
                closing = self._closing.match(text, end)
                if closing and (calls := _attempt(lambda: {"name": opening[1], "arguments": arguments})):
                    return calls, closing.end()
        whole = self._paired.match(text) if self._format.pair else None
        if whole and (self._format.foot or (is_closed and whole.end() == len(text))):
            end = whole.end()
        elif not self._format.pair and is_closed and self._format.has_own_syntax:
            end = len(text)
        else:
            return None
        parser = self._parser
        calls = _attempt(lambda: parser(text[:end].strip(), self._tools)) if parser else []
        return (calls, end) if calls else None


def _loosely(literal: str) -> str:
    """Models vary the white space, and number their calls."""
    parts = regex.findall(r'<[^<>\s]*>?|[^\s<"]+|"', literal)
    return _GAP + "".join(regex.escape(part).replace(":0", r":\d+") + _GAP for part in parts)


def _attempt(parse: Callable[[], Any]) -> list[ToolCall]:
    try:
        found = parse()
        return [_call(entry) for entry in (found if isinstance(found, list) else [found])]
    except Exception:  # parsers raise all sorts at text that is not theirs
        return []


def _begins_json(text: str) -> bool:
    try:
        pydantic_core.from_json(text.replace("\n", " ").replace("\t", " "), allow_partial=True)
    except ValueError:
        return False
    return True


def _call(entry: Any) -> ToolCall:
    entry = entry["function"] if isinstance(entry.get("function"), dict) else entry
    name, arguments = entry["name"].strip(), entry.get("arguments", entry.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = _decoder.decode(arguments.strip() or "{}")
    if not regex.fullmatch(r"\S+", name) or not isinstance(arguments, dict):
        raise ValueError("not a call")
    encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return ToolCall(f"call_{secrets.token_hex(12)}", name, encoded.encode(errors="replace").decode())
