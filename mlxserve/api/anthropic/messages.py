"""Anthropic's Messages API."""

import base64
import contextlib
import re
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.api.errors import anthropic_error
from mlxserve.api.middleware.body_size import is_large
from mlxserve.api.schemas.body import Body, Items, at_most, read_body, validate
from mlxserve.api.schemas.content import Part, as_parts, flatten, newest_user
from mlxserve.api.schemas.fields import SamplingFields, Stops, ThinkingFields
from mlxserve.api.schemas.tools import Function, ToolObjects, answer_schema, log_hosted, tool_call, tool_use
from mlxserve.api.streaming import ReplyResponse, Translator, named_event, report
from mlxserve.config.values import Integer
from mlxserve.core.events import AnswerDelta, CallDelta, Event, Failed, Finished, ReasoningDelta, Started
from mlxserve.core.request import MAX_MESSAGES, ChatRequest, Json, Message, Tool, ToolCall
from mlxserve.errors import InvalidThinkingBudget

# An agent's first system line changes with each request, and would spoil every cache hit.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_SIGNATURE = "mlxserve:"
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}


class _Block(Part):
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Any = ""
    is_error: bool = False
    signature: str = ""
    source: Any = None
    title: str = ""
    tool_name: str = ""

    def readable(self) -> Part:
        """Documents, search results and tool references are text too."""
        source = self.source if isinstance(self.source, dict) else {}
        inner = {"text": source.get("data"), "content": source.get("content")}.get(str(source.get("type")))
        inner = self.content if self.type == "search_result" else inner
        if self.type == "tool_reference":
            return Part(text=f"The tool {self.tool_name} is available.")
        if self.type not in ("document", "search_result") or inner is None:
            return self
        parts = validate({"content": inner}, _Result, self.type).content
        return Part(text=flatten([Part(text=self.title), *parts], self.type))

    def thought(self) -> str:
        with contextlib.suppress(ValueError):
            if not self.thinking and self.signature.startswith(_SIGNATURE):
                return base64.b64decode(self.signature.removeprefix(_SIGNATURE)).decode()
        return self.thinking


_Blocks = Annotated[Items[_Block], BeforeValidator(as_parts)]


class _Result(Body):
    content: _Blocks = Field(default_factory=list)


class _Message(Body):
    role: Literal["user", "assistant", "system"]
    content: _Blocks

    def messages(self, param: str, newest: bool) -> list[Message]:
        results = [
            self._result(b, f"{param}[{i}]") for i, b in enumerate(self.content) if b.type == "tool_result"
        ]
        calls = tuple(tool_call(b.id, b.name, b.input) for b in self.content if b.type == "tool_use")
        thoughts = [block.thought() for block in self.content if block.type == "thinking"]
        rest = [block.readable() for block in self.content if block.type not in ("tool_result", "tool_use")]
        text = flatten(rest, param, newest=newest and not results)
        if self.role == "assistant":
            return [Message("assistant", text, "\n\n".join(thoughts) if thoughts else None, calls), *results]
        return [*results, *([Message(self.role, text)] if text or not results else [])]

    @staticmethod
    def _result(block: _Block, param: str) -> Message:
        parts = validate({"content": block.content}, _Result, param).content
        text = flatten([part.readable() for part in parts], param)
        return Message("tool", f"Error: {text}" if block.is_error else text, tool_call_id=block.tool_use_id)


class _OutputConfig(Body):
    effort: str | None = None
    format: Json = Field(default_factory=dict)


class _Prompt(SamplingFields, ThinkingFields):
    model: str | None = None
    system: _Blocks = Field(default_factory=list)
    messages: Annotated[Items[_Message], at_most(MAX_MESSAGES)] = Field(min_length=1)
    tools: ToolObjects = Field(default_factory=list)
    tool_choice: Json = Field(default_factory=lambda: {"type": "auto"})
    output_config: _OutputConfig = _OutputConfig()
    output_format: Json = Field(default_factory=dict)

    def request(self) -> ChatRequest:
        instructions = [
            block.model_copy(update={"text": _BILLING_LINE.sub("", block.text)}) for block in self.system
        ]
        messages = [Message("system", text)] if (text := flatten(instructions, "system")) else []
        newest = newest_user([message.role for message in self.messages])
        for index, message in enumerate(self.messages):
            messages += message.messages(f"messages[{index}].content", index == newest)
        # Agents send output_config.effort even with thinking off, so it is no switch.
        asked = self.thinking_options()
        enabled = True if asked.enabled is None and asked.budget else asked.enabled
        thinking = replace(
            self.thinking_options(self.output_config.effort), enabled=enabled, off_unless_asked=True
        )
        return ChatRequest(
            messages=tuple(messages),
            model=self.model,
            sampling=self.sampling(),
            thinking=thinking,
            tool_use=tool_use(
                self._tools(), self._choice(), not self.tool_choice.get("disable_parallel_tool_use")
            ),
            schema=answer_schema(self.output_config.format or self.output_format, "output_config.format"),
            template_kwargs=self.template_kwargs(),
        )

    def _choice(self) -> Json:
        dropped = [entry.get("name") for entry in self.tools if not _is_function(entry)]
        return {"type": "auto"} if self.tool_choice.get("name", "") in dropped else self.tool_choice

    def _tools(self) -> list[Tool]:
        log_hosted(entry["type"] for entry in self.tools if not _is_function(entry))
        return [
            validate(entry, Function, f"tools[{index}]").tool()
            for index, entry in enumerate(self.tools)
            if _is_function(entry)
        ]


def _is_function(tool: Json) -> bool:
    return "input_schema" in tool or tool.get("type") in (None, "custom")


class _Messages(_Prompt):
    max_tokens: Annotated[Integer, Field(ge=0)] | None = None
    stop_sequences: Stops = Field(default_factory=list)
    stream: bool = False


async def messages(http: Request) -> Response:
    return await read_body(http, _Messages, _reply)


async def count_tokens(http: Request) -> Response:
    request = await read_body(http, _Prompt, _Prompt.request)
    count = await http.app.state.engine.count_tokens(request, is_large=is_large(http.scope))
    return JSONResponse({"input_tokens": count})


def _reply(body: _Messages) -> Response:
    request = replace(body.request(), max_tokens=body.max_tokens, stop=tuple(body.stop_sequences))
    ceiling = request.thinking.ceiling
    if request.thinking.enabled and ceiling is not None and body.max_tokens and ceiling >= body.max_tokens:
        raise InvalidThinkingBudget(
            f"thinking.budget_tokens must be less than max_tokens: it requires max_tokens >= {ceiling + 1}.",
            "thinking.budget_tokens",
        )
    translator = _MessagesTranslator(hides_thinking=getattr(body.thinking, "display", None) == "omitted")
    return ReplyResponse(request, translator, stream=body.stream)


class _MessagesTranslator(Translator):
    id_prefix = "msg_"

    def __init__(self, hides_thinking: bool) -> None:
        self._hides_thinking = hides_thinking
        self.may_inline = not hides_thinking
        self._open_block: str | None = None
        self._index = -1
        self._thought: list[str] = []

    def keep_alive(self) -> str:
        return named_event("ping")

    def stream(self, event: Event) -> str:
        match event:
            case Started(prompt_tokens, cached_tokens):
                usage = _input_usage(prompt_tokens, cached_tokens) | {"output_tokens": 0}
                return named_event("message_start", message=self._message([], usage))
            case ReasoningDelta(text):
                opening = self._enter({"type": "thinking", "thinking": "", "signature": ""})
                self._thought.append(text)
                return opening + (
                    "" if self._hides_thinking else self._delta("thinking_delta", thinking=text)
                )
            case AnswerDelta(text):
                return self._enter({"type": "text", "text": ""}) + self._delta("text_delta", text=text)
            case CallDelta(call):
                opening = self._leave() + self._enter(_tool_use(call) | {"input": {}})
                return opening + self._delta("input_json_delta", partial_json=call.arguments)
            case Finished():
                ending = named_event(
                    "message_delta", delta=_stop(event), usage=_usage(event), **report(event)
                )
                return self._leave() + ending + named_event("message_stop")
            case Failed(error):
                return named_event("error", error=anthropic_error(error)["error"])

    def whole(self, end: Finished) -> Json:
        content: list[Json] = []
        if thought := end.message.reasoning:
            shown = "" if self._hides_thinking else thought
            content.append({"type": "thinking", "thinking": shown, "signature": self._signature(thought)})
        if end.message.content:
            content.append({"type": "text", "text": end.message.content})
        content += map(_tool_use, end.message.tool_calls)
        return self._message(content, _usage(end)) | _stop(end) | report(end)

    def _message(self, content: list[Json], usage: Json) -> Json:
        head = {"id": self.reply_id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": usage}

    def _signature(self, thought: str) -> str:
        """Clients echo it, so it can carry a thought that they did not want to see."""
        return _SIGNATURE + (base64.b64encode(thought.encode()).decode() if self._hides_thinking else "")

    def _enter(self, block: Json) -> str:
        if block["type"] == self._open_block:
            return ""
        closing = self._leave()
        self._open_block, self._index = block["type"], self._index + 1
        return closing + named_event("content_block_start", index=self._index, content_block=block)

    def _leave(self) -> str:
        kind, self._open_block = self._open_block, None
        thought, self._thought = "".join(self._thought), []
        signature = (
            self._delta("signature_delta", signature=self._signature(thought)) if kind == "thinking" else ""
        )
        return signature + named_event("content_block_stop", index=self._index) if kind else ""

    def _delta(self, kind: str, **fields: str) -> str:
        return named_event("content_block_delta", index=self._index, delta={"type": kind, **fields})


def _tool_use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments_object}


def _stop(end: Finished) -> Json:
    reason = _STOP_REASONS.get(end.reason, "end_turn" if end.stop_sequence is None else "stop_sequence")
    return {"stop_reason": reason, "stop_sequence": end.stop_sequence}


def _input_usage(prompt_tokens: int, cached: int) -> Json:
    return {
        "input_tokens": prompt_tokens - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
    }


def _usage(end: Finished) -> Json:
    return _input_usage(end.usage.prompt_tokens, end.usage.cached_tokens) | {
        "output_tokens": end.usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": end.thinking.tokens},
    }
