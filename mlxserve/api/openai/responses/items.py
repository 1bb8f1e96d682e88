"""OpenAI's Responses API: input items, as messages."""

from dataclasses import replace
from typing import Any

from pydantic import Field

from mlxserve.api.opaque_thought import decode_thought
from mlxserve.api.openai.responses.tools import flat_name
from mlxserve.api.schemas.body import Body, unsupported, validate
from mlxserve.api.schemas.content import ROLES, Content, flatten, joined_around_calls, newest_turn
from mlxserve.api.schemas.tools import tool_call
from mlxserve.core.request import Json, Message
from mlxserve.errors import RequestError

# Joining copies the text, so many small items would take quadratic time without this limit.
_LONGEST_JOINED_TEXT = 100_000
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_TURN_KINDS = ("message", "reasoning", *_CALLS, *_RESULTS)
_KINDS = (*_TURN_KINDS, "additional_tools", "item_reference")


class _Item(Body):
    role: str = "user"
    content: Content = Field(default_factory=list)
    summary: Content = Field(default_factory=list)
    encrypted_content: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str | Json = "{}"
    input: str = ""
    output: Content = Field(default_factory=list)


def hosted_kinds(entries: list[Json]) -> list[object]:
    return [kind for entry in entries if (kind := _kind(entry)) not in _KINDS]


def to_messages(entries: list[Json]) -> list[Message]:
    newest = newest_turn(list(map(_role, entries)))
    messages: list[Message] = []
    for index, entry in enumerate(entries):
        kind, param = _kind(entry), f"input[{index}]"
        if kind == "item_reference" or entry.keys() == {"id"}:
            raise unsupported(param, "Send the item itself.", what="item_reference")
        if kind not in _TURN_KINDS:
            continue
        item = validate(entry, _Item, param)
        if kind in _RESULTS:
            output = flatten(item.output, f"{param}.output")
            messages.append(Message("tool", output.text, tool_call_id=item.call_id, pictures=output.pictures))
        elif kind != "message" or item.role == "assistant":
            turn = messages.pop() if messages and _continues(messages[-1], kind) else Message("assistant")
            messages.append(_with_item(turn, kind, item, param))
        elif item.role in ROLES:
            content = flatten(item.content, param, newest=index in newest, place=f"{param}.content")
            messages.append(Message(ROLES[item.role], content.text, pictures=content.pictures))
        else:
            raise RequestError(
                f"{param}.role must be user, assistant, system or developer.", param=f"{param}.role"
            )
    return messages


def _kind(entry: Json) -> Any:
    return entry.get("type") or "message"


def _role(entry: Json) -> str:
    if (kind := _kind(entry)) == "message":
        return entry.get("role") or "user"
    if kind in _RESULTS:
        return "tool"
    return "assistant" if kind in _TURN_KINDS else "system"


def _continues(last: Message, kind: str) -> bool:
    """One assistant turn arrives as several items: its reasoning, then its calls and the text around them."""
    if last.role != "assistant":
        return False
    if kind == "reasoning":
        return not (last.content or last.tool_calls) and len(last.reasoning or "") <= _LONGEST_JOINED_TEXT
    if kind == "message":
        return not last.content or (bool(last.tool_calls) and len(last.content) <= _LONGEST_JOINED_TEXT)
    return True


def _with_item(turn: Message, kind: str, item: _Item, param: str) -> Message:
    if kind == "reasoning":
        shown = flatten(item.content or item.summary, param).text_with_notes
        thought = shown or decode_thought(item.encrypted_content)
        return replace(turn, reasoning="\n\n".join(filter(None, [turn.reasoning, thought])))
    if kind == "message":
        content = flatten(item.content, param, place=f"{param}.content")
        text = joined_around_calls(turn.content, content.text)
        return replace(turn, content=text, pictures=turn.pictures + content.pictures)
    arguments = {"input": item.input} if kind == "custom_tool_call" else item.arguments
    call = tool_call(item.call_id, flat_name(item.namespace, item.name), arguments)
    return replace(turn, tool_calls=(*turn.tool_calls, call))
