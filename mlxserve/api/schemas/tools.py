"""Tools, calls and schemas as the APIs spell them."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from mlxserve.api.schemas.body import Body, Items, at_most, validate, without_nulls
from mlxserve.core.limits import MAX_CALL_NAME_LENGTH, MAX_TOOL_NAME_LENGTH, MAX_TOOLS
from mlxserve.core.request import Json, Tool, ToolCall, ToolUse
from mlxserve.errors import RequestError
from mlxserve.server.request_log import note_once

_CHOICE_TYPES = ("auto", "none", "any", "required", "function", "tool", "custom", None)
_MOST_KINDS_LOGGED = 8
_INVALID_JSON = "INVALID_JSON"


class Function(Body):
    name: str = Field(min_length=1, max_length=MAX_TOOL_NAME_LENGTH, pattern=r"^\S+$")
    description: str = ""
    parameters: Json = Field(
        default_factory=dict, validation_alias=AliasChoices("parameters", "input_schema")
    )
    strict: Any = None

    def tool(self) -> Tool:
        parameters = self.parameters or {"type": "object", "properties": {}}
        return Tool(self.name, self.description, parameters, is_strict=self.strict is True)


class ToolEntry(Body):
    type: str = "function"
    function: Function | None = None


ToolEntries = Annotated[Items[ToolEntry], at_most(MAX_TOOLS)]
ToolObjects = Annotated[Items[Json], at_most(MAX_TOOLS)]


class _Allowed(ToolEntry):
    name: str = ""


class _AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[_Allowed], at_most(MAX_TOOLS)]


class _Called(Body):
    name: str = Field(min_length=1)
    arguments: str | Json = "{}"


class CallEntry(Body):
    id: str = ""
    function: _Called

    def call(self) -> ToolCall:
        return tool_call(self.id, self.function.name, self.function.arguments)


def tool_call(call_id: str, name: str, arguments: str | Json) -> ToolCall:
    # Templates repeat the name for each result, which multiplies its length.
    if len(name) > MAX_CALL_NAME_LENGTH:
        raise RequestError(f"A call's name has {len(name)} characters; the limit is {MAX_CALL_NAME_LENGTH}.")
    if isinstance(arguments, str):
        return ToolCall(call_id, name, arguments)
    # Undo `arguments_as_object`. A streamed call may also have null for the keys that were already sent.
    is_only_value = sum(value is not None for value in arguments.values()) == 1
    if is_only_value and isinstance(written := arguments.get(_INVALID_JSON), str):
        return ToolCall(call_id, name, written)
    return ToolCall(call_id, name, json.dumps(arguments, ensure_ascii=False))


def arguments_as_object(call: ToolCall) -> Json:
    """The arguments for an API that requires an object.

    Broken JSON is wrapped under a key that no tool accepts, and `tool_call` unwraps it when it comes back.
    """
    with contextlib.suppress(ValueError):
        if call.is_whole:
            json.dumps(arguments := call.arguments_object, allow_nan=False)  # 1e999 parses to infinity
            return arguments
    return {_INVALID_JSON: call.arguments}


def function_tools(entries: Sequence[ToolEntry]) -> list[Tool]:
    for index, entry in enumerate(entries):
        if entry.type == "function" and not entry.function:
            raise RequestError(f"tools[{index}].function is missing.", param=f"tools[{index}].function")
    log_hosted(entry.type for entry in entries if not entry.function)
    return [entry.function.tool() for entry in entries if entry.function]


def log_hosted(kinds: Iterable[object]) -> None:
    """A hosted tool, such as web search, runs on its provider's servers, so it is dropped here."""
    for kind in sorted({str(kind)[:60] for kind in kinds})[:_MOST_KINDS_LOGGED]:
        note_once(f"Dropping the hosted tool {kind!r}: only its provider can run it.")


def tool_use(tools: list[Tool], choice: Any, parallel: bool = True) -> ToolUse:
    """`choice` is a mode, or an object that names a tool in any API's way."""
    if isinstance(choice, dict):
        named = choice["function"] if isinstance(choice.get("function"), dict) else choice
        if (name := named.get("name")) is not None:
            if all(tool.name != name for tool in tools):
                raise RequestError(
                    f"tool_choice names {name!r}, which is not among the tools.", param="tool_choice"
                )
            return ToolUse(tuple(tools), "required", only=(name,), parallel=False)
        if choice.get("type") == "allowed_tools":
            return _allowed_tools(tools, without_nulls(choice).get("allowed_tools", choice), parallel)
        # Any other type names a hosted tool. That was dropped, so the model is left to choose.
        choice = choice.get("type") if choice.get("type") in _CHOICE_TYPES else "auto"
    choice = "required" if choice == "any" else choice
    if choice not in ("auto", "none", "required"):
        raise RequestError("tool_choice must be auto, none, required, or name a tool.", param="tool_choice")
    if choice == "required" and not tools:
        raise RequestError(
            "tool_choice requires a call, but there are no tools to call.", param="tool_choice"
        )
    return ToolUse(tuple(tools), choice, parallel=parallel)


def _allowed_tools(tools: list[Tool], choice: Any, parallel: bool) -> ToolUse:
    allowed = validate(choice, _AllowedTools, "tool_choice")
    names = {entry.function.name if entry.function else entry.name for entry in allowed.tools}
    only = tuple(tool.name for tool in tools if tool.name in names)
    return ToolUse(tuple(tools), allowed.mode if only else "none", only, parallel)
