"""OpenAI's Responses API: the request side."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import Response

from mlxserve.api.openai.responses.items import hosted_kinds, to_messages
from mlxserve.api.openai.responses.reply import ResponsesTranslator
from mlxserve.api.openai.responses.store import ResponseStore
from mlxserve.api.openai.responses.tools import ToolOffer, flat_name
from mlxserve.api.schemas.body import Body, Items, at_most, read_body, unsupported
from mlxserve.api.schemas.constraints import ConstraintFields, format_constraint
from mlxserve.api.schemas.fields import SamplingFields, ThinkingFields, TokenLimit
from mlxserve.api.schemas.tools import ToolObjects, log_hosted, tool_use
from mlxserve.api.streaming import ReplyResponse
from mlxserve.core.limits import MAX_MESSAGES
from mlxserve.core.request import ChatRequest, Json, Message, ToolUse
from mlxserve.errors import RequestError

_LOGPROBS = "message.output_text.logprobs"


class _Text(Body):
    format: Json = Field(default_factory=dict)


def _as_items(given: Any) -> Any:
    return [{"content": given}] if isinstance(given, str) else given


class _Create(SamplingFields, ThinkingFields, ConstraintFields):
    model: str | None = None
    input: Annotated[Items[Json], at_most(MAX_MESSAGES), BeforeValidator(_as_items)] = Field(
        default_factory=list
    )
    instructions: str = ""
    max_output_tokens: TokenLimit = None
    tools: ToolObjects = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    stream: bool = False
    store: bool = True
    previous_response_id: str = ""
    conversation: Any = None
    prompt: Any = None
    background: bool = False
    truncation: Literal["auto", "disabled"] | None = None
    include: Items[str] = Field(default_factory=list)


async def create_response(http: Request) -> Response:
    return await read_body(http, _Create, lambda body: _reply(body, http.app.state.responses))


def _reply(body: _Create, store: ResponseStore) -> Response:
    _refuse_unsupported(body)
    offer = _offered_tools(body)
    earlier = store.conversation(body.previous_response_id) if body.previous_response_id else []
    messages = [*earlier, *to_messages(body.input)]
    system = [Message("system", body.instructions)] if body.instructions else []
    request = ChatRequest(
        messages=(*system, *messages),
        may_truncate=body.truncation == "auto" if body.truncation else None,
        model=body.model,
        max_tokens=body.max_output_tokens,
        max_tokens_name="max_output_tokens",
        sampling=body.sampling(),
        thinking=body.thinking_options(),
        tool_use=tool_use(offer.tools, _tool_choice(body), body.parallel_tool_calls),
        constraint=body.constraint(format_constraint(body.text.format, "text.format")),
        template_kwargs=body.template_kwargs(),
    )
    if not request.messages:
        raise RequestError("input holds no message.", param="input")

    def save(response_id: str, reply: Message) -> bool:
        return store.add(response_id, _with_reply(messages, reply))

    translator = ResponsesTranslator(
        echoed=_echoed_fields(body, request.tool_use),
        origins=offer.origins,
        as_summary=bool(body.reasoning.summary),
        save=save if body.store else None,
    )
    return ReplyResponse(request, translator, stream=body.stream)


def _refuse_unsupported(body: _Create) -> None:
    for name in ("conversation", "prompt", "background"):
        if getattr(body, name):
            raise unsupported(name, "Send the conversation in input, or use previous_response_id.")
    if _LOGPROBS in body.include:
        raise unsupported("include", "Use logprobs on /v1/chat/completions.", what=f"include: {_LOGPROBS}")


def _offered_tools(body: _Create) -> ToolOffer:
    offer = ToolOffer()
    offer.add(body.tools, "tools")
    for index, entry in enumerate(body.input):
        if entry.get("type") == "additional_tools":
            offer.add_from(entry, f"input[{index}]")
    log_hosted([*offer.hosted, *hosted_kinds(body.input)])
    return offer


def _tool_choice(body: _Create) -> Any:
    choice = body.tool_choice
    if isinstance(choice, dict) and choice.get("namespace"):
        return {"name": flat_name(str(choice["namespace"]), str(choice.get("name")))}
    return choice


def _echoed_fields(body: _Create, use: ToolUse) -> Json:
    tools = [{"type": "function", "strict": False, **tool.as_function()["function"]} for tool in use.tools]
    return {
        "tools": tools,
        "tool_choice": use.choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "max_output_tokens": body.max_output_tokens,
        "previous_response_id": body.previous_response_id or None,
    }


def _with_reply(messages: list[Message], reply: Message) -> list[Message]:
    """A reply that continued a final assistant message is joined with it into one turn."""
    if not messages or not messages[-1].can_be_continued:
        return [*messages, reply]
    *earlier, start = messages
    reasoning = (start.reasoning or "") + (reply.reasoning or "")
    turn = replace(
        reply, content=start.content + reply.content, reasoning=reasoning or None, pictures=start.pictures
    )
    return [*earlier, turn]
