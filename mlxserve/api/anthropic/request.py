"""Anthropic's Messages API: the request side."""

import functools
import re
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlxserve.api.anthropic.reply import MessagesTranslator
from mlxserve.api.opaque_thought import decode_thought
from mlxserve.api.schemas.body import Body, Items, at_most, read_body, validate
from mlxserve.api.schemas.constraints import ConstraintFields, format_constraint
from mlxserve.api.schemas.content import (
    Flattened,
    Part,
    as_parts,
    flatten,
    flatten_part,
    joined,
    joined_around_calls,
    newest_turn,
)
from mlxserve.api.schemas.fields import SamplingFields, Stops, ThinkingFields
from mlxserve.api.schemas.tools import Function, ToolObjects, log_hosted, tool_call, tool_use
from mlxserve.api.streaming import ReplyResponse
from mlxserve.config.values import Integer
from mlxserve.core.limits import MAX_MESSAGES
from mlxserve.core.request import ChatRequest, Json, Message, ThinkingOptions, Tool
from mlxserve.errors import InvalidThinkingBudget

# An agent's first system line changes with each request, and would spoil every cache hit.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class _Block(Part):
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Any = ""
    is_error: bool = False
    signature: str = ""
    title: str = ""
    tool_name: str = ""

    def readable(self, param: str, newest: bool = False) -> Part | Flattened:
        """Turn a document, a search result or a tool reference into text. Other blocks stay as they are."""
        if self.type == "tool_reference":
            return Part(text=f"The tool {self.tool_name} is available.")
        if self.type == "document":
            return self._document(param, newest)
        if self.type == "search_result":
            return self._with_title(self.content, param, newest)
        return self

    def thought(self) -> str:
        return self.thinking or decode_thought(self.signature)

    def _document(self, param: str, newest: bool) -> Part | Flattened:
        source = self.source if isinstance(self.source, dict) else {}
        kind = source.get("type")
        if kind == "text" and source.get("data") is not None:
            return self._with_title(source["data"], param, newest)
        if kind == "content" and source.get("content") is not None:
            return self._with_title(source["content"], param, newest)
        data = source.get("data") if kind == "base64" else None
        return validate({"type": "file", "filename": self.title, "file_data": data}, Part, self.type)

    def _with_title(self, content: Any, param: str, newest: bool) -> Flattened:
        parts = validate({"content": content}, _Result, self.type).content
        return flatten([Part(text=self.title), *parts], param, newest=newest)


_Blocks = Annotated[Items[_Block], BeforeValidator(as_parts)]


class _Result(Body):
    content: _Blocks = Field(default_factory=list)


class _Message(Body):
    role: Literal["user", "assistant", "system"]
    content: _Blocks

    def messages(self, param: str, newest: bool) -> list[Message]:
        """Each tool result in this message becomes a message of its own."""
        results = [
            self._result(b, f"{param}[{i}]") for i, b in enumerate(self.content) if b.type == "tool_result"
        ]
        calls = tuple(tool_call(b.id, b.name, b.input) for b in self.content if b.type == "tool_use")
        thoughts = [block.thought() for block in self.content if block.type == "thinking"]
        content = self._without_results(param, newest and not results)
        said = Message(self.role, content.text, pictures=content.pictures)
        if self.role == "assistant":
            reasoning = "\n\n".join(thoughts) if thoughts else None
            return [replace(said, reasoning=reasoning, tool_calls=calls), *results]
        return [*results, *([said] if said.content or not results else [])]

    def _without_results(self, param: str, newest: bool) -> Flattened:
        runs: list[list[Flattened]] = [[]]
        for index, block in enumerate(self.content):
            if block.type == "tool_use":
                runs.append([])
            elif block.type != "tool_result":
                runs[-1].append(
                    flatten_part(block.readable(param, newest), param, f"{param}[{index}]", newest)
                )
        texts = [joined(run) for run in runs]
        text = functools.reduce(joined_around_calls, (each.text for each in texts), "")
        return Flattened(text, tuple(picture for each in texts for picture in each.pictures))

    @staticmethod
    def _result(block: _Block, param: str) -> Message:
        parts = validate({"content": block.content}, _Result, param).content
        result = flatten([part.readable(param) for part in parts], f"{param}.content")
        text = f"Error: {result.text}" if block.is_error else result.text
        return Message("tool", text, tool_call_id=block.tool_use_id, pictures=result.pictures)


class _OutputConfig(Body):
    effort: str | None = None
    format: Json = Field(default_factory=dict)


class _Prompt(SamplingFields, ThinkingFields, ConstraintFields):
    model: str | None = None
    system: _Blocks = Field(default_factory=list)
    messages: Annotated[Items[_Message], at_most(MAX_MESSAGES)] = Field(min_length=1)
    tools: ToolObjects = Field(default_factory=list)
    tool_choice: Json = Field(default_factory=lambda: {"type": "auto"})
    output_config: _OutputConfig = _OutputConfig()
    output_format: Json = Field(default_factory=dict)

    def request(self) -> ChatRequest:
        messages, thinking = self._conversation(), self._thinking()
        return ChatRequest(
            messages=messages,
            model=self.model,
            sampling=self.sampling(),
            thinking=thinking,
            tool_use=tool_use(
                self._tools(), self._choice(), not self.tool_choice.get("disable_parallel_tool_use")
            ),
            constraint=self.constraint(
                format_constraint(self.output_config.format or self.output_format, "output_config.format")
            ),
            template_kwargs=self.template_kwargs(),
        )

    def _conversation(self) -> tuple[Message, ...]:
        instructions = [
            block.model_copy(update={"text": _BILLING_LINE.sub("", block.text)}) for block in self.system
        ]
        newest = newest_turn(["system", *(message.role for message in self.messages)])
        system = flatten(instructions, "system", newest=0 in newest)
        messages = [Message("system", system.text, pictures=system.pictures)] if system.text else []
        for index, message in enumerate(self.messages):
            messages += message.messages(f"messages[{index}].content", index + 1 in newest)
        return tuple(messages)

    def _thinking(self) -> ThinkingOptions:
        # Agents send output_config.effort even with thinking off, so that field must not turn it on.
        asked = self.thinking_options()
        enabled = True if asked.enabled is None and asked.budget else asked.enabled
        with_effort = self.thinking_options(self.output_config.effort)
        return replace(with_effort, enabled=enabled, off_unless_asked=True)

    def _choice(self) -> Json:
        """A choice that names a hosted tool, which is dropped, leaves the model to choose."""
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


async def create(http: Request) -> Response:
    return await read_body(http, _Messages, _reply)


async def count_tokens(http: Request) -> Response:
    request = await read_body(http, _Prompt, _Prompt.request)
    count = await http.app.state.engine.count_tokens(request, is_large=http.scope["arrival"].is_large)
    return JSONResponse({"input_tokens": count})


def _reply(body: _Messages) -> Response:
    request = replace(body.request(), max_tokens=body.max_tokens, stop=tuple(body.stop_sequences))
    ceiling = request.thinking.ceiling
    if request.thinking.enabled and ceiling is not None and body.max_tokens and ceiling >= body.max_tokens:
        raise InvalidThinkingBudget(
            f"thinking.budget_tokens must be less than max_tokens: it requires max_tokens >= {ceiling + 1}.",
            "thinking.budget_tokens",
        )
    translator = MessagesTranslator(hides_thinking=getattr(body.thinking, "display", None) == "omitted")
    return ReplyResponse(request, translator, stream=body.stream)
