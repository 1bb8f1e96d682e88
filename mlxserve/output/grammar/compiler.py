"""Structured output: a constraint on the answer, or a call that is required, as an llguidance grammar."""

import contextlib
import itertools
import json
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import llguidance

from mlxserve.core.json_schema import list_at, non_null_options
from mlxserve.core.request import Constraint, Grammar, Json, Tool
from mlxserve.errors import RequestError
from mlxserve.models.vocabulary import Vocabulary, any_of
from mlxserve.output.grammar.json_rules import (
    ArgumentRules,
    TooManyReferences,
    in_any_order,
    schema_rule,
)
from mlxserve.output.grammar.keywords import Unenforced, enforceable
from mlxserve.output.grammar.matcher import Matchers
from mlxserve.output.tools.formats import JSON_TOOLS, ToolFormat
from mlxserve.thinking.protocols import THINK, ReasoningProtocol

log = logging.getLogger(__name__)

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
        self, constraint: Constraint | None, tools: Sequence[Tool], *, parallel: bool, answer_header: str
    ) -> Grammar:
        """The reply is an answer that meets `constraint`, or calls to `tools`."""
        parameters = enforceable([tool.parameters for tool in tools], self._can_compile)
        for tool, (_, left_out) in zip(tools, parameters, strict=True):
            _report_unenforced(left_out, "tools", f"the parameters of {tool.name}", is_strict=tool.is_strict)
        tools = [replace(tool, parameters=kept) for tool, (kept, _) in zip(tools, parameters, strict=True)]

        frame = self._protocol.frame
        answer_end, message_end = (frame.answer_end, frame.message_end) if frame else ("", "")
        rules, choices = [], []
        if constraint:
            choices.append(f"{self._literal(answer_header)} answer {self._literal(answer_end + message_end)}")
            rules.append(f"answer: {self._answer_rule(constraint)}")
        if tools:
            rules += self._rules_for_tools(tools)
            rules += self._rules_for_calls(tools, parallel=parallel)
            choices.append(f"{self._literal(answer_end)} calls {self._literal(message_end)}")
        source = "\n".join([f"start: {' | '.join(choices)}", *rules])
        return Grammar(source, constraint.param if constraint else "tools")

    def _answer_rule(self, constraint: Constraint) -> str:
        if constraint.pattern:
            return f"/{llguidance.regex_to_lark(constraint.pattern)}/"
        if constraint.schema is None:
            return " | ".join(self._literal(choice) or '""' for choice in constraint.choices)
        [(schema, left_out)] = enforceable([constraint.schema], self._can_compile)
        _report_unenforced(left_out, constraint.param, "the answer's schema", is_strict=constraint.is_strict)
        return schema_rule(schema, is_strict=constraint.is_strict)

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
            [f"start: {schema_rule(schema, is_strict=True)}" for schema in schemas]
        )

    def _rules_for_tools(self, tools: Sequence[Tool]) -> list[str]:
        """Some schemas work only in one piece, as when an optional part matches nothing."""
        spelled_out = {}
        for number, tool in enumerate(tools):
            with contextlib.suppress(TooManyReferences):
                spelled_out[number] = "\n".join(self._call_rules(f"tool{number}", tool))
        verdicts = self._matchers.can_compile([f"start: tool{n}\n{text}" for n, text in spelled_out.items()])
        usable = dict(itertools.compress(spelled_out.items(), verdicts))
        return [usable.get(n) or f"tool{n}: {self._call_in_one_piece(tool)}" for n, tool in enumerate(tools)]

    def _call_in_one_piece(self, tool: Tool) -> str:
        layout = JSON_TOOLS if self._format.pair else self._format
        arguments = schema_rule(_arguments_schema(tool), is_strict=tool.is_strict)
        return f"{self._literal(layout.opening(tool.name))} {arguments} {self._literal(layout.foot)}"

    def _call_rules(self, rule: str, tool: Tool) -> list[str]:
        schema, layout = _arguments_schema(tool), self._format
        if layout.pair and not _can_be_paired(schema):
            layout = JSON_TOOLS  # which every format's reader also takes
        opening, foot = self._literal(layout.opening(tool.name)), self._literal(layout.foot)
        values = ArgumentRules(rule, schema, is_strict=tool.is_strict)
        if not layout.pair:
            return [f"{rule}: {opening} {values.name_for(schema)} {foot}", *values.definitions()]
        rules, required, optional = [f"{rule}: {opening} {rule}_pairs {foot}"], list[str](), list[str]()
        for number, (key, value) in enumerate(schema["properties"].items()):
            name = f"{rule}_value{number}"
            before = layout.pair.opening(key, _kinds_of(value)[0]["type"])
            (required if key in schema.get("required", ()) else optional).append(
                f"{self._literal(before)} {name}"
            )
            rules.append(self._value_rule(name, value, values, layout.pair.after))
        return [*rules, *in_any_order(f"{rule}_pairs", required, optional), *values.definitions()]

    def _value_rule(self, name: str, schema: Json, values: ArgumentRules, after: str) -> str:
        """Between tags, a string is written bare, and anything else as JSON."""
        kinds = _kinds_of(schema)
        if not _is_string(schema):
            return f"{name}: {values.name_for(schema)} {self._literal(after)}"
        if "enum" in kinds[0]:
            spelled = (
                option if isinstance(option, str) else json.dumps(option) for option in kinds[0]["enum"]
            )
            return f"{name}: " + " | ".join(self._literal(option + after) for option in spelled)
        bounds = f"{{{kinds[0].get('minLength', 0)},{kinds[0].get('maxLength', '')}}}"
        lazy = "" if self._controls.search(after) else "[lazy]"
        return f"{name}{lazy}: /(?s:.{bounds})/ {self._literal(after)}"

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


def _arguments_schema(tool: Tool) -> Json:
    if "properties" not in tool.parameters and tool.parameters.keys() - {"type"}:
        return tool.parameters
    return {"type": "object", "additionalProperties": False, **tool.parameters}


def _kinds_of(schema: Json) -> list[Json]:
    return non_null_options(schema) or list_at(schema, "anyOf") or [schema]


def _is_string(schema: Json) -> bool:
    return all(option.get("type") == "string" for option in _kinds_of(schema))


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


def _can_be_paired(schema: Json) -> bool:
    """Whether each argument can be written as a tagged pair. If not, the call is written in plain JSON."""
    properties = schema.get("properties")
    if not (isinstance(properties, dict) and isinstance(schema.get("required", []), list)):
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
