"""Structured output: a schema, or a call that is required, as an llguidance grammar."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from mlxserve.core.request import Grammar, Json, Tool
from mlxserve.errors import RequestError
from mlxserve.models.vocabulary import Vocabulary, any_of
from mlxserve.output.grammar.keywords import Unenforced, enforceable
from mlxserve.output.grammar.matcher import Matchers
from mlxserve.output.tools.formats import JSON_TOOLS, ToolFormat
from mlxserve.thinking.protocols import THINK, ReasoningProtocol

log = logging.getLogger(__name__)

# Fixed separators, or a model that would rather say something else fills its limit with white space.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_MOST_COPIED = 100_000
_LOOSE_STRING = {"type", "description", "title", "default", "examples", "minLength", "maxLength"}
_NOT_STRINGS = ("object", "array", "integer", "number", "boolean")


class GrammarCompiler:
    def __init__(
        self,
        vocabulary: Vocabulary,
        tool_format: ToolFormat,
        matchers: Matchers,
        protocol: ReasoningProtocol = THINK,
    ) -> None:
        self._protocol = protocol
        self._matchers = matchers
        self._vocabulary = vocabulary
        self._format = tool_format

    def compile(
        self,
        schema: Json | None,
        tools: Sequence[Tool],
        *,
        parallel: bool,
        answer_header: str,
        is_strict: bool = False,
    ) -> Grammar:
        """The answer is a value of `schema`, or calls to `tools`. `is_strict` applies to `schema`."""
        wanted = [{} if schema is None else schema, *(tool.parameters for tool in tools)]
        (answer, left_out), *parameters = enforceable(wanted, self._can_compile)
        _report_unenforced(left_out, "response_format", "the answer's schema", is_strict=is_strict)
        for tool, (_, left_out) in zip(tools, parameters, strict=True):
            _report_unenforced(left_out, "tools", f"the parameters of {tool.name}", is_strict=tool.is_strict)
        tools = [replace(tool, parameters=kept) for tool, (kept, _) in zip(tools, parameters, strict=True)]

        frame = self._protocol.frame
        answer_end, message_end = (frame.answer_end, frame.message_end) if frame else ("", "")
        rules, choices = [], []
        if schema is not None:
            choices.append(f"{self._literal(answer_header)} answer {self._literal(answer_end + message_end)}")
            rules.append(f"answer: {_json_rule(answer, is_strict=is_strict)}")
        if tools:
            rules += [
                rule for number, tool in enumerate(tools) for rule in self._call_rules(f"tool{number}", tool)
            ]
            rules += self._rules_for_calls(tools, parallel=parallel)
            choices.append(f"{self._literal(answer_end)} calls {self._literal(message_end)}")
        source = "\n".join([f"start: {' | '.join(choices)}", *rules])
        return Grammar(source, "tools" if schema is None else "response_format")

    def _rules_for_calls(self, tools: Sequence[Tool], *, parallel: bool) -> list[str]:
        tool_format, headers, literal = self._format, self._protocol.headers, self._literal
        start, joiner = tool_format.start, tool_format.joiner
        calls = [f"tool{number}" for number in range(len(tools))]
        if headers and headers.call:  # each call is a message to its tool
            calls = [
                f"{literal(headers.call.format(name=tool.name) + start)} {call}"
                for tool, call in zip(tools, calls, strict=True)
            ]
            start, joiner = "", tool_format.end + self._protocol.end + headers.turn
        more = f"({literal(joiner)} call)*" if parallel and not tool_format.one_call_a_turn else ""
        return [
            f"calls: {literal(start)} call {more} {literal(tool_format.end)}",
            f"call: {' | '.join(calls)}",
        ]

    def _can_compile(self, schemas: Sequence[Json]) -> list[bool]:
        return self._matchers.can_compile(
            [f"start: {_json_rule(schema, is_strict=True)}" for schema in schemas]
        )

    def _call_rules(self, rule: str, tool: Tool) -> list[str]:
        schema = {"type": "object", "additionalProperties": False, **tool.parameters}
        if "properties" not in schema and tool.parameters.keys() - {"type"}:
            schema = tool.parameters
        layout = self._format
        if layout.pair and not _can_be_paired(schema):
            layout = JSON_TOOLS  # which every format's reader also takes
        opening, foot = self._literal(layout.opening(tool.name)), self._literal(layout.foot)
        if not layout.pair:
            return [
                f"{rule}: {opening} {rule}_args {foot}",
                f"{rule}_args: {_json_rule(schema, is_strict=tool.is_strict)}",
            ]
        rules, pairs = [], []
        for number, (key, value) in enumerate(schema.get("properties", {}).items()):
            name = f"{rule}_value{number}"
            optional = "" if key in (schema.get("required") or ()) else "?"
            before = layout.pair.opening(key, _non_null_options(value)[0]["type"])
            pairs.append(f"({self._literal(before)} {name}){optional}")
            rules += self._value_rules(name, value, schema, layout.pair.after, is_strict=tool.is_strict)
        return [f"{rule}: {opening} {' '.join(pairs)} {foot}", *rules]

    def _value_rules(self, name: str, schema: Json, root: Json, after: str, *, is_strict: bool) -> list[str]:
        """Between tags, a string is written bare, and anything else as JSON."""
        kinds = _non_null_options(schema)
        if not _is_string(schema):
            rule = _json_rule(_with_root_embedded(schema, root), is_strict=is_strict)
            return [f"{name}: {name}_json {self._literal(after)}", f"{name}_json: {rule}"]
        if "enum" in kinds[0]:
            return [
                f"{name}: " + " | ".join(self._literal(f"{option}{after}") for option in kinds[0]["enum"])
            ]
        bounds = f"{{{kinds[0].get('minLength', 0)},{kinds[0].get('maxLength', '')}}}"
        lazy = "" if self._controls.search(after) else "[lazy]"
        return [f"{name}{lazy}: /(?s:.{bounds})/ {self._literal(after)}"]

    def _literal(self, text: str) -> str:
        """Fixed text in the grammar's syntax, with each control token given by its id."""
        parts, start = [], 0
        for control in self._controls.finditer(text):
            [token] = self._vocabulary.encode_within(control[0])
            parts += [json.dumps(text[start : control.start()]), f"<[{token}]>"]
            start = control.end()
        return " ".join(part for part in [*parts, json.dumps(text[start:])] if part != '""')

    @cached_property
    def _controls(self) -> re.Pattern[str]:
        return any_of(token.content for token in self._vocabulary.added.values() if token.content[0] in "<[")


def _non_null_options(schema: Json) -> list[Json]:
    options: list[Json] = schema.get("anyOf") or [schema]
    return [option for option in options if option.get("type") != "null"] or options


def _is_string(schema: Json) -> bool:
    return all(option.get("type") == "string" for option in _non_null_options(schema))


def _json_rule(schema: Json, *, is_strict: bool) -> str:
    """A rule for a JSON value. Unless it is strict, llguidance may ignore keywords that fail together."""
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": not is_strict}})


def _report_unenforced(left_out: list[Unenforced], param: str, whose: str, *, is_strict: bool) -> None:
    """Refuse a strict schema with keywords that cannot be enforced, and log those of any other."""
    if not left_out:
        return
    first = f"{left_out[0].keyword} at {left_out[0].place[:300]} in {whose}"
    if is_strict:
        message = f"A grammar cannot enforce {first}. Remove it, or set strict to false."
        raise RequestError(message, param=param, code="invalid_schema")
    others = f", nor {len(left_out) - 1} more" if left_out[1:] else ""
    log.info("A grammar cannot enforce %r%s, so that is passed over.", first, others)


def _with_root_embedded(schema: Json, root: Json) -> Json:
    """One property's schema, whose references still lead where they did in `root`."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    whole = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    moved: Json = json.loads(
        json.dumps(schema | {"$defs": {"root": whole}}).replace('"$ref": "#', '"$ref": "#/$defs/root')
    )
    return moved


def _can_be_paired(schema: Json) -> bool:
    """Whether each argument can be written as a tagged pair. If not, the call is written in plain JSON."""
    properties = schema.get("properties")
    if not (isinstance(properties, dict) and isinstance(schema.get("required", []), list)):
        return False
    text = json.dumps(schema)
    if text.count('"$ref"') * len(text) > _MOST_COPIED:  # each reference brings a copy of the whole schema
        return False
    return all(map(_fits_a_pair, properties.values()))


def _fits_a_pair(value: Any) -> bool:
    """A pair's value is either a bare string or JSON, so its schema must not allow both."""
    options = value.get("anyOf", [value]) if isinstance(value, dict) else None
    if not (options and isinstance(options, list) and all(isinstance(option, dict) for option in options)):
        return False
    kinds = [option for option in options if option.get("type") != "null"]
    if all(option.get("type") in _NOT_STRINGS for option in kinds):
        return True
    if len(kinds) != 1 or kinds[0].get("type") != "string":
        return False
    [string] = kinds
    has_options = isinstance(string.get("enum"), list) and bool(string["enum"])
    has_whole_bounds = all(type(string.get(key, 0)) is int for key in ("minLength", "maxLength"))
    return has_options or (string.keys() <= _LOOSE_STRING and has_whole_bounds)
