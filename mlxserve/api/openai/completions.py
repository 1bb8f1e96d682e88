"""OpenAI's chat completions and text completions."""

import time
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from mlxserve.api.openai.errors import error_body
from mlxserve.api.schemas.body import Body, Items, read_body, unsupported
from mlxserve.api.schemas.chat_messages import ChatMessages, to_messages
from mlxserve.api.schemas.constraints import ConstraintFields
from mlxserve.api.schemas.fields import SamplingFields, Stops, ThinkingFields, TokenLimit
from mlxserve.api.schemas.tools import ToolEntries, function_tools, tool_use
from mlxserve.api.streaming import ReplyResponse
from mlxserve.api.translator import Translator, joined_chunks, logprob_entries, report, to_json
from mlxserve.config.values import Integer
from mlxserve.core.events import (
    AnswerDelta,
    ArgumentsDelta,
    CallStarted,
    Event,
    Failed,
    Finished,
    ReasoningDelta,
    TokenLogprob,
)
from mlxserve.core.limits import MAX_TOP_LOGPROBS
from mlxserve.core.request import ChatRequest, Json, Message, function_call
from mlxserve.errors import RequestError
from mlxserve.server.reply import Reply


class _StreamOptions(Body):
    include_usage: bool = False
    include_progress: bool = False


class _Generation(SamplingFields, ThinkingFields, ConstraintFields):
    model: str | None = None
    max_tokens: TokenLimit = None
    max_completion_tokens: TokenLimit = None
    stop: Stops = Field(default_factory=list)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    def request(self, **route_fields: Any) -> ChatRequest:
        return ChatRequest(
            model=self.model,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            max_tokens_name="max_completion_tokens" if self.max_completion_tokens else "max_tokens",
            sampling=self.sampling(),
            thinking=self.thinking_options(),
            stop=tuple(self.stop),
            constraint=self.constraint(),
            template_kwargs=self.template_kwargs(),
            **route_fields,
        )


class _Chat(_Generation):
    messages: ChatMessages = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: ToolEntries = Field(default_factory=list)
    parallel_tool_calls: bool = True
    tool_choice: Any = "auto"
    reasoning_format: Any = None
    modalities: Items[Literal["text"]] = Field(default_factory=list)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: Literal[False] = False

    def check_continuation(self, last: Message) -> None:
        """vLLM's clients say whether the last message is to be continued. Here its role decides."""
        continues = last.can_be_continued
        for name, actual in (("continue_final_message", continues), ("add_generation_prompt", not continues)):
            if getattr(self, name) not in (None, actual):
                raise unsupported(name, "A last message is continued if, and only if, it is the assistant's.")


class _Completion(_Generation):
    prompt: str | Items[Integer] | Items[str] | Items[Items[Integer]]
    suffix: str = ""
    logprobs: Integer | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    add_special_tokens: Literal[True] = True

    def raw_prompt(self) -> str | tuple[int, ...]:
        prompt: Any = self.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                raise unsupported("prompt", "Send one request for each.", what="More than one prompt")
            [prompt] = prompt
        return prompt if isinstance(prompt, str) else tuple(prompt)


_WHOLE = _StreamOptions(include_usage=True)


async def create_chat(http: Request) -> Response:
    return await read_body(http, _Chat, _chat_reply)


async def create_text(http: Request) -> Response:
    return await read_body(http, _Completion, _text_reply)


def _chat_reply(body: _Chat) -> Response:
    request = body.request(
        messages=to_messages(body.messages),
        tool_use=tool_use(function_tools(body.tools), body.tool_choice, body.parallel_tool_calls),
        top_logprobs=body.top_logprobs if body.logprobs or body.top_logprobs else None,
    )
    body.check_continuation(request.messages[-1])
    translator = _ChatTranslator(
        body.stream_options if body.stream else _WHOLE, request.top_logprobs is not None
    )
    translator.may_inline = body.reasoning_format != "separate"
    return ReplyResponse(request, translator, stream=body.stream)


def _text_reply(body: _Completion) -> Response:
    request = body.request(raw_prompt=body.raw_prompt(), suffix=body.suffix, top_logprobs=body.logprobs)
    translator = _TextTranslator(body.stream_options if body.stream else _WHOLE, body.logprobs is not None)
    return ReplyResponse(request, translator, stream=body.stream)


class _CompletionTranslator(Translator):
    """What the two routes share. They differ in the shape of a choice."""

    chunk_object: str
    whole_object: str
    last_line = "data: [DONE]\n\n"

    def __init__(self, options: _StreamOptions, with_logprobs: bool) -> None:
        self._options = options
        self._last_progress: Json = {}
        self._with_logprobs = with_logprobs
        self._created = int(time.time())

    def error(self, error: RequestError) -> Json:
        return error_body(error)

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def line(self, chunk: Json) -> str:
        return f"data: {to_json(chunk)}\n\n"

    def progress(self, reply: Reply) -> list[Json]:
        if not self._options.include_progress or reply.progress == self._last_progress:
            return []
        self._last_progress = reply.progress
        return [self._envelope([], progress=reply.progress)]

    def collect(self, chunks: list[Json]) -> Json:
        whole = joined_chunks(chunks, "text", "content", "reasoning_content")
        choice = joined_chunks(whole["choices"], "text", "content", "reasoning_content")
        return whole | {"object": self.whole_object, "choices": [choice]}

    def _envelope(self, choices: list[Json], **extra: Any) -> Json:
        head = {"id": self.reply_id, "object": self.chunk_object, "created": self._created}
        return {**head, "model": self.model, "choices": choices, **extra}

    def _chunk(self, choice: Json, **extra: Any) -> Json:
        return self._envelope([{"index": 0, "finish_reason": None, **choice}], **extra)

    def _ending(self, event: Event, last_choice: Json) -> list[Json]:
        if not isinstance(event, Finished):
            return [error_body(event.error)] if isinstance(event, Failed) else []
        last = self._chunk(last_choice | {"finish_reason": event.reason}, **report(event))
        usage = self._envelope([], usage=_usage(event), timings=event.timings)
        return [last, usage] if self._options.include_usage else [last]


class _ChatTranslator(_CompletionTranslator):
    id_prefix = "chatcmpl-"
    chunk_object, whole_object = "chat.completion.chunk", "chat.completion"
    _calls_sent = 0

    def opening(self) -> list[Json]:
        return [self._chunk({"delta": {"role": "assistant"}, "logprobs": self._logprobs(())})]

    def chunks(self, event: Event) -> list[Json]:
        match event:
            case ReasoningDelta(text):
                return [self._chunk({"delta": {"reasoning_content": text}})]
            case AnswerDelta(text, logprobs):
                return [self._chunk({"delta": {"content": text}, "logprobs": self._logprobs(logprobs)})]
            case CallStarted(call_id, name):
                self._calls_sent += 1
                return [self._call_chunk(function_call(call_id, name, ""))]
            case ArgumentsDelta(text):
                return [self._call_chunk({"function": {"arguments": text}})]
        return self._ending(event, {"delta": {}})

    def collect(self, chunks: list[Json]) -> Json:
        whole = super().collect(chunks)
        [choice] = whole["choices"]
        message = choice["message"] = choice.pop("delta")
        message.setdefault("content", None if "tool_calls" in message else "")
        if whole["thinking"]["ended_by"] and not whole["thinking"]["tokens"]:  # an empty thought has no delta
            message.setdefault("reasoning_content", "")
        if "tool_calls" in message:
            calls = groupby(message["tool_calls"], lambda piece: piece.pop("index"))
            message["tool_calls"] = [joined_chunks(pieces, "arguments") for _, pieces in calls]
        return whole

    def _call_chunk(self, fields: Json) -> Json:
        return self._chunk({"delta": {"tool_calls": [{"index": self._calls_sent - 1, **fields}]}})

    def _logprobs(self, logprobs: Sequence[TokenLogprob]) -> Json | None:
        return {"content": logprob_entries(logprobs)} if self._with_logprobs else None


class _TextTranslator(_CompletionTranslator):
    id_prefix = "cmpl-"
    chunk_object = whole_object = "text_completion"
    _offset = 0

    def chunks(self, event: Event) -> list[Json]:
        if isinstance(event, AnswerDelta):
            return [self._chunk({"text": event.text, "logprobs": self._logprobs(event.logprobs)})]
        return self._ending(event, {"text": "", "logprobs": self._logprobs(())})

    def _logprobs(self, logprobs: Sequence[TokenLogprob]) -> Json | None:
        if not self._with_logprobs:
            return None
        offsets = []
        for entry in logprobs:
            offsets.append(self._offset)
            self._offset += len(entry.text)
        return {
            "tokens": [entry.text for entry in logprobs],
            "token_logprobs": [entry.logprob for entry in logprobs],
            "top_logprobs": [{top.text: top.logprob for top in entry.alternatives} for entry in logprobs],
            "text_offset": offsets,
        }


def _usage(end: Finished) -> Json:
    return {
        "prompt_tokens": end.usage.prompt_tokens,
        "completion_tokens": end.usage.completion_tokens,
        "total_tokens": end.usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": end.usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": end.thinking.tokens},
    }
