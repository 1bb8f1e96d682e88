"""What a chat template does with tools, calls and results."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from mlxserve.chat.probe.sentinels import ANSWER, ASK, FOLLOW_UP, MORE, Render
from mlxserve.core.request import Json, Tool

_NAME, _OTHER_NAME, _KEY, _RESULT = "zq_first", "zq_second", "zq_key", "ZqresultqZ"
_TOOLS = [
    Tool(
        name, "A probe.", {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
    ).as_function()
    for name in ("zq_listed", "zq_also")
]
_FIELD = "zq_field" * 8  # long, since one template leaves out what would not fit on a line
_INNER = {"type": "object", "properties": {_FIELD: {"type": "string"}}}
_NESTED = {"type": "object", "properties": {"description": _INNER}}  # a name that is also a keyword
_WRAPPED: list[Json] = [{"$ref": "#/$defs/Spot"}, {"anyOf": [_NESTED, {"type": "integer"}]}]


@dataclass(frozen=True)
class ToolFacts:
    lists_tools: bool
    shows_whole_schemas: bool
    """As JSON does. Otherwise it may still show the fields of an object, and of a list's items."""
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
    def loop(*names: str, as_string: bool, turn: Json | None = None, then: Json | None = None) -> str:
        arguments = json.dumps({_KEY: "x"}) if as_string else {_KEY: "x"}
        ids = [f"call0000{number}" for number, _ in enumerate(names)]
        calls = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, name in zip(ids, names, strict=True)
        ]
        results = [
            {"role": "tool", "tool_call_id": call_id, "name": "f", "content": _RESULT} for call_id in ids
        ]
        calling = (turn or {"role": "assistant", "content": ""}) | {"tool_calls": calls}
        return attempt([ASK, calling, *results, *([then] if then else [])], tools=_TOOLS)

    def is_faithful(text: str) -> bool:
        return _KEY in text and f"{{'{_KEY}" not in text and f'\\"{_KEY}' not in text

    def shows(parameter: Json) -> bool:
        parameters = {"type": "object", "properties": {"x": parameter}, "$defs": {"Spot": _NESTED}}
        if "$ref" not in json.dumps(parameter):
            del parameters["$defs"]
        return _FIELD in attempt([ASK], tools=[Tool("f", "A probe.", parameters).as_function()])

    lists_tools = "zq_listed" in attempt([ASK], tools=_TOOLS)
    as_string = not is_faithful(loop(_NAME, as_string=False))
    single = loop(_NAME, as_string=as_string)
    parallel = loop(_NAME, _OTHER_NAME, as_string=as_string)
    spoken = loop(_NAME, as_string=as_string, turn=add_reasoning({"role": "assistant", "content": ANSWER}))
    shows_calls = is_faithful(single)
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
        takes_text_with_calls=not shows_calls or 0 <= spoken.find(ANSWER) < spoken.find(_RESULT),
        takes_user_after_result=not single or FOLLOW_UP in loop(_NAME, as_string=as_string, then=MORE),
    )


def _shows_lone_result(attempt: Render) -> bool:
    return _RESULT in attempt(
        [ASK, {"role": "assistant", "content": ANSWER}, {"role": "tool", "content": _RESULT}]
    )
