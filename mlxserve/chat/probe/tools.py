"""What a chat template does with tools, calls and results."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from mlxserve.chat.probe.sentinels import ANSWER, ASK, FOLLOW_UP, MORE, Render
from mlxserve.core.request import Json, Tool, function_call

_NAME, _OTHER_NAME, _KEY, _RESULT = "zq_first", "zq_second", "zq_key", "ZqresultqZ"
_TOOLS = [
    Tool(
        name, "A probe.", {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
    ).as_function()
    for name in ("zq_listed", "zq_also")
]
# The name is long, because one template leaves out a schema that would not fit on a line.
_FIELD = "zq_field" * 8
_INNER = {"type": "object", "properties": {_FIELD: {"type": "string"}}}
# The field is named after a schema keyword, because some templates mistake such a field for the keyword.
_NESTED = {"type": "object", "properties": {"description": _INNER}}
_WRAPPED: list[Json] = [{"$ref": "#/$defs/Spot"}, {"anyOf": [_NESTED, {"type": "integer"}]}]


@dataclass(frozen=True)
class ToolFacts:
    lists_tools: bool
    shows_whole_schemas: bool
    """Whether it shows every part of a tool's schema, as printing the JSON does.

    If not, it may still show the fields of an object and of a list's items, which the next two record.
    """
    shows_fields: bool
    shows_fields_of_items: bool
    arguments: Literal["object", "string"] | None
    """The type that it reads a call's arguments in. None if it leaves calls out."""
    shows_results: bool
    shows_id_for_name: bool
    takes_parallel_calls: bool
    takes_text_with_calls: bool
    takes_user_after_result: bool


def probe_tools(attempt: Render, add_reasoning: Callable[[Json], Json]) -> ToolFacts:
    loop, shows = partial(_render_tool_loop, attempt), partial(_shows_field, attempt)
    lists_tools = "zq_listed" in attempt([ASK], tools=_TOOLS)
    as_string = not _shows_arguments_as_given(loop(_NAME, as_string=False))
    single = loop(_NAME, as_string=as_string)
    parallel = loop(_NAME, _OTHER_NAME, as_string=as_string)
    with_text = loop(_NAME, as_string=as_string, turn=add_reasoning({"role": "assistant", "content": ANSWER}))
    shows_calls = _shows_arguments_as_given(single)
    return ToolFacts(
        lists_tools=lists_tools,
        shows_whole_schemas=not lists_tools or all(map(shows, _WRAPPED)),
        shows_fields=shows(_NESTED),
        shows_fields_of_items=shows({"type": "array", "items": _NESTED}),
        arguments=("string" if as_string else "object") if shows_calls else None,
        # Some templates show a result only after a call that they wrote themselves.
        shows_results=_RESULT in single and (shows_calls or _shows_lone_result(attempt)),
        shows_id_for_name=shows_calls and _NAME not in single,
        takes_parallel_calls=not shows_calls or parallel.count(_KEY) == 2,
        takes_text_with_calls=not shows_calls or 0 <= with_text.find(ANSWER) < with_text.find(_RESULT),
        takes_user_after_result=not single or FOLLOW_UP in loop(_NAME, as_string=as_string, then=MORE),
    )


def _render_tool_loop(
    attempt: Render, *names: str, as_string: bool, turn: Json | None = None, then: Json | None = None
) -> str:
    """Render a question, a `turn` that calls each of `names`, the results, and the message `then`."""
    arguments = json.dumps({_KEY: "x"}) if as_string else {_KEY: "x"}
    calls = [function_call(f"call0000{number}", name, arguments) for number, name in enumerate(names)]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "name": "f", "content": _RESULT} for call in calls
    ]
    calling = (turn or {"role": "assistant", "content": ""}) | {"tool_calls": calls}
    return attempt([ASK, calling, *results, *([then] if then else [])], tools=_TOOLS)


def _shows_arguments_as_given(rendering: str) -> bool:
    """Arguments of the wrong type come out as a Python dict, or as JSON that was escaped twice."""
    return _KEY in rendering and f"{{'{_KEY}" not in rendering and f'\\"{_KEY}' not in rendering


def _shows_field(attempt: Render, parameter: Json) -> bool:
    """Whether the field that is nested in this parameter's schema reaches the prompt."""
    parameters: Json = {"type": "object", "properties": {"x": parameter}}
    if "$ref" in json.dumps(parameter):
        parameters["$defs"] = {"Spot": _NESTED}
    return _FIELD in attempt([ASK], tools=[Tool("f", "A probe.", parameters).as_function()])


def _shows_lone_result(attempt: Render) -> bool:
    return _RESULT in attempt(
        [ASK, {"role": "assistant", "content": ANSWER}, {"role": "tool", "content": _RESULT}]
    )
