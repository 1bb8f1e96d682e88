"""OpenAI's Responses API, with no stored state: the request side."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import Response

from mlxserve.api.openai.responses.reply import ResponsesTranslator
from mlxserve.api.openai.responses.tools import ToolOffer, flat_name
from mlxserve.api.schemas.body import Body, Items, at_most, read_body, unsupported, validate
from mlxserve.api.schemas.content import ROLES, Content, flatten, newest_user
from mlxserve.api.schemas.fields import SamplingFields, ThinkingFields, TokenLimit
from mlxserve.api.schemas.tools import (
    ToolObjects,
    answer_schema,
    is_strict,
    log_hosted,
    tool_call,
    tool_use,
)
from mlxserve.api.streaming import ReplyResponse
from mlxserve.core.limits import MAX_MESSAGES
from mlxserve.core.request import ChatRequest, Json, Message
from mlxserve.errors import RequestError

_LONGEST_JOINED_THOUGHT = 100_000  # joining copies it
_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_TURN_KINDS = ("message", "reasoning", *_CALLS, *_RESULTS)
_KINDS = (*_TURN_KINDS, "additional_tools", "item_reference")


class _Item(Body):
    role: str = "user"
    content: Content = Field(default_factory=list)
    summary: Content = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str | Json = "{}"
    input: str = ""
    output: Content = Field(default_factory=list)


class _Text(Body):
    format: Json = Field(default_factory=dict)


def _as_items(given: Any) -> Any:
    return [{"content": given}] if isinstance(given, str) else given


class _Create(SamplingFields, ThinkingFields):
    model: str | None = None
    input: Annotated[Items[Json], at_most(MAX_MESSAGES), BeforeValidator(_as_items)] = Field(min_length=1)
    instructions: str = ""
    max_output_tokens: TokenLimit = None
    tools: ToolObjects = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    stream: bool = False
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False
    top_logprobs: Any = None


async def create_response(http: Request) -> Response:
    return await read_body(http, _Create, _reply)


def _reply(body: _Create) -> Response:
    for name in ("previous_response_id", "conversation", "prompt", "background"):
        if getattr(body, name):
            raise unsupported(name, "This server stores nothing, so send the whole conversation in input.")
    if body.top_logprobs:
        raise unsupported("top_logprobs", "Use /v1/chat/completions for log-probabilities.")
    offer = ToolOffer()
    offer.add(body.tools, "tools")
    for index, entry in enumerate(body.input):
        if entry.get("type") == "additional_tools":
            offer.add_from(entry, f"input[{index}]")
    log_hosted([*offer.hosted, *(kind for entry in body.input if (kind := _kind(entry)) not in _KINDS)])
    system = [Message("system", body.instructions)] if body.instructions else []
    choice = body.tool_choice
    if isinstance(choice, dict) and choice.get("namespace"):
        choice = {"name": flat_name(str(choice["namespace"]), str(choice.get("name")))}
    request = ChatRequest(
        messages=(*system, *_messages(body.input)),
        model=body.model,
        max_tokens=body.max_output_tokens,
        max_tokens_name="max_output_tokens",
        sampling=body.sampling(),
        thinking=body.thinking_options(),
        tool_use=tool_use(offer.tools, choice, body.parallel_tool_calls),
        schema=answer_schema(body.text.format, "text.format"),
        is_schema_strict=is_strict(body.text.format),
        template_kwargs=body.template_kwargs(),
    )
    if not request.messages:
        raise RequestError("input holds no message.", param="input")
    translator = ResponsesTranslator(
        echoed={
            "tools": [
                {"type": "function", "strict": False, **tool.as_function()["function"]}
                for tool in offer.tools
            ],
            "tool_choice": request.tool_use.choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "max_output_tokens": body.max_output_tokens,
        },
        origins=offer.origins,
        as_summary=bool(body.reasoning.summary),
    )
    return ReplyResponse(request, translator, stream=body.stream)


def _kind(entry: Json) -> Any:
    return entry.get("type") or "message"


def _messages(entries: list[Json]) -> list[Message]:
    newest = newest_user([e.get("role", "user") if _kind(e) == "message" else "tool" for e in entries])
    messages: list[Message] = []
    for index, entry in enumerate(entries):
        kind, param = _kind(entry), f"input[{index}]"
        if kind == "item_reference" or entry.keys() == {"id"}:
            raise unsupported(param, "Send the item itself.", what="item_reference")
        if kind not in _TURN_KINDS:
            continue
        item = validate(entry, _Item, param)
        if kind in _RESULTS:
            messages.append(Message("tool", flatten(item.output, param), tool_call_id=item.call_id))
        elif kind != "message" or item.role == "assistant":
            _add_to_turn(messages, kind, item, param)
        elif item.role in ROLES:
            messages.append(Message(ROLES[item.role], flatten(item.content, param, newest=index == newest)))
        else:
            raise RequestError(
                f"{param}.role must be user, assistant, system or developer.", param=f"{param}.role"
            )
    return messages


def _add_to_turn(messages: list[Message], kind: str, item: _Item, param: str) -> None:
    """One assistant turn arrives as several items: its reasoning, its text and its calls."""
    last = messages[-1] if messages and messages[-1].role == "assistant" else None
    continues = last is not None and (
        kind in _CALLS or not (last.content or (kind == "reasoning" and last.tool_calls))
    )
    if last and kind == "reasoning" and len(last.reasoning or "") > _LONGEST_JOINED_THOUGHT:
        continues = False
    turn = messages.pop() if continues else Message("assistant")
    if kind == "reasoning":
        thoughts = [turn.reasoning, flatten(item.content or item.summary, param)]
        turn = replace(turn, reasoning="\n\n".join(filter(None, thoughts)))
    elif kind == "message":
        turn = replace(turn, content=flatten(item.content, param))
    else:
        arguments = {"input": item.input} if kind == "custom_tool_call" else item.arguments
        call = tool_call(item.call_id, flat_name(item.namespace, item.name), arguments)
        turn = replace(turn, tool_calls=(*turn.tool_calls, call))
    messages.append(turn)
