"""Ollama's chat and generate routes."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import Field, model_validator
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from mlxserve.api.ollama.context import from_context, to_context
from mlxserve.api.ollama.errors import error_body
from mlxserve.api.ollama.keep_alive import KeepAlive
from mlxserve.api.schemas.body import Items, read_body, unsupported
from mlxserve.api.schemas.chat_messages import ChatMessages, to_messages
from mlxserve.api.schemas.constraints import ANY_OBJECT, ConstraintFields
from mlxserve.api.schemas.content import Flattened, joined, listed_pictures
from mlxserve.api.schemas.fields import SamplingFields, Stops, ThinkingFields
from mlxserve.api.schemas.refused import refuse_unsupported
from mlxserve.api.schemas.tools import ToolEntries, arguments_as_object, function_tools, tool_use
from mlxserve.api.streaming import ReplyResponse, unless_client_leaves
from mlxserve.api.translator import Translator, joined_chunks, logprob_entries, report, to_json
from mlxserve.config.values import Integer
from mlxserve.core.events import AnswerDelta, Event, Failed, Finished, ReasoningDelta, TokenLogprob
from mlxserve.core.limits import MAX_TOP_LOGPROBS
from mlxserve.core.request import EFFORTS, ChatRequest, Constraint, Json, Message, ToolCall
from mlxserve.errors import RequestError
from mlxserve.server.client import EngineClient
from mlxserve.server.pending import Loading

_OPTIONS = {"num_predict", "stop", "repeat_penalty"}.union(
    SamplingFields.model_fields, ThinkingFields.model_fields, ConstraintFields.model_fields
)


class _Generation(SamplingFields, ThinkingFields, ConstraintFields, KeepAlive):
    model: str | None = None
    options: Json = Field(default_factory=dict)
    num_predict: Integer = -1
    stop: Stops = Field(default_factory=list)
    think: bool | str | None = None
    format: Literal["", "json"] | Json = ""
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    stream: bool = True
    truncate: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _lift_options(cls, data: Any) -> Any:
        """Ollama nests these fields in `options`.

        Copy them to the top level, where the other APIs have them.
        """
        if not isinstance(data, dict) or not isinstance(options := data.get("options"), dict):
            return data
        refuse_unsupported(options, supported=_OPTIONS)
        return data | {name: options[name] for name in _OPTIONS if options.get(name) is not None}

    def reply(self, translator: "_OllamaTranslator", **route_fields: Any) -> Response:
        level = self.think if isinstance(self.think, str) else None
        if level not in (None, "none", *EFFORTS):
            raise RequestError(f"think must be true, false or one of {', '.join(EFFORTS)}.", param="think")
        fields = self
        if isinstance(self.think, bool):
            fields = self.model_copy(update={"enable_thinking": self.think})
        schema = ANY_OBJECT if self.format == "json" else self.format or None
        request = ChatRequest(
            model=self.model,
            max_tokens=self.num_predict if self.num_predict >= 0 else None,
            max_tokens_name="num_predict",
            sampling=self.sampling(),
            thinking=fields.thinking_options(level),
            stop=tuple(self.stop),
            constraint=self.constraint(Constraint("format", schema)),
            top_logprobs=self.top_logprobs if self.logprobs else None,
            template_kwargs=self.template_kwargs(),
            keep_alive=self.keep_alive,
            may_truncate=self.truncate,
            **route_fields,
        )
        return ReplyResponse(request, translator, stream=self.stream)


class _Chat(_Generation):
    messages: ChatMessages = Field(default_factory=list)
    tools: ToolEntries = Field(default_factory=list)


class _Generate(_Generation):
    prompt: str = ""
    system: str = ""
    raw: bool = False
    template: str = ""
    images: list[Any] = Field(default_factory=list)
    context: Items[Integer] = Field(default_factory=list)
    suffix: str = ""


async def chat(http: Request) -> Response:
    return await read_body(http, _Chat, _chat_reply)


async def generate(http: Request) -> Response:
    return await read_body(http, _Generate, _generated_reply)


def _chat_reply(body: _Chat) -> Response:
    if not body.messages:
        return _LoadOrUnload(body, _ChatTranslator())
    tools = tool_use(function_tools(body.tools), "auto")
    return body.reply(_ChatTranslator(), messages=to_messages(body.messages), tool_use=tools)


def _generated_reply(body: _Generate) -> Response:
    is_raw = body.raw or bool(body.suffix)
    if body.template or (body.context and is_raw):
        raise unsupported("template" if body.template else "context", "Leave it out.")
    pictures = listed_pictures(body.images, "images", "images", newest=True)
    question = joined([*pictures, Flattened(body.prompt)])
    if not (question.text or body.suffix):
        return _LoadOrUnload(body, _GenerateTranslator())
    if is_raw and question.pictures:
        raise question.pictures[0].error("a raw prompt has no place for it.", "unsupported_parameter")
    if is_raw:
        return body.reply(_GenerateTranslator(), raw_prompt=body.prompt, suffix=body.suffix)
    earlier = from_context(body.context)
    if body.system:
        earlier = [Message("system", body.system), *(each for each in earlier if each.role != "system")]
    messages = (*earlier, Message("user", question.text, pictures=question.pictures))
    return body.reply(_GenerateTranslator(messages), messages=messages)


class _LoadOrUnload(Response):
    """Apps send an empty request to have a model of any kind ready, or to free it."""

    def __init__(self, body: _Generation, translator: "_OllamaTranslator") -> None:
        super().__init__()
        self._body, self._translator = body, translator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await unless_client_leaves(self._serve(scope, receive, send), receive)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        engine: EngineClient = scope["app"].state.engine
        body, translator = self._body, self._translator
        if body.keep_alive == 0:
            translator.model, reason = await engine.unload(body.model), "unload"
        else:
            await engine.complete(loading := Loading("load-", body.model, body.keep_alive, scope["arrival"]))
            translator.model, reason = loading.model, "load"
        line = translator.chunk(Message("assistant")) | {"done": True, "done_reason": reason}
        await JSONResponse(line)(scope, receive, send)


class _OllamaTranslator(Translator):
    id_prefix = "ollama-"
    media_type = "application/x-ndjson"
    report_key = "thinking"

    def __init__(self) -> None:
        self._started = time.perf_counter_ns()
        self._calls_sent = 0

    @abstractmethod
    def message_fields(self, message: Message) -> Json: ...

    def chunk(self, message: Message, logprobs: Sequence[TokenLogprob] = ()) -> Json:
        head = {
            "model": self.model,
            "id": self.reply_id,
            "created_at": datetime.now(UTC).isoformat(),
            "done": False,
        }
        scores = {"logprobs": logprob_entries(logprobs)} if logprobs else {}
        return head | self.message_fields(message) | scores

    def error(self, error: RequestError) -> Json:
        return error_body(error)

    def line(self, chunk: Json) -> str:
        return to_json(chunk) + "\n"

    def keep_alive(self) -> str:
        """A blank line breaks several clients, so this is a whole chunk with nothing in it."""
        return self.line(self.chunk(Message("assistant")))

    def chunks(self, event: Event) -> list[Json]:
        match event:
            case ReasoningDelta(text):
                return [self.chunk(Message("assistant", reasoning=text))]
            case AnswerDelta(text, logprobs):
                return [self.chunk(Message("assistant", text), logprobs)]
            case Finished():
                # Ollama's protocol cannot stream part of a call, so calls are sent at the end.
                calls = [self.chunk(Message("assistant", tool_calls=(call,))) for call in _whole_calls(event)]
                return [*calls, self.chunk(Message("assistant")) | self._ending(event)]
        return [error_body(event.error)] if isinstance(event, Failed) else []

    def collect(self, chunks: list[Json]) -> Json:
        return joined_chunks(chunks, "content", "thinking", "response")

    def _ending(self, end: Finished) -> Json:
        return {
            "done": True,
            "done_reason": "length" if end.reason == "length" else "stop",
            "total_duration": time.perf_counter_ns() - self._started,
            "load_duration": int(end.timings["queue_ms"] * 1e6),
            "prompt_eval_count": end.usage.prompt_tokens,
            "prompt_eval_duration": int(end.timings["prompt_ms"] * 1e6),
            "eval_count": end.usage.completion_tokens,
            "eval_duration": int(end.timings["predicted_ms"] * 1e6),
            "timings": end.timings,
            self.report_key: report(end)["thinking"],
        }


class _ChatTranslator(_OllamaTranslator):
    def message_fields(self, message: Message) -> Json:
        fields: Json = {"role": "assistant", "content": message.content}
        if message.reasoning:
            fields["thinking"] = message.reasoning
        if message.tool_calls:
            fields["tool_calls"] = list(map(self._call, message.tool_calls))
        return {"message": fields}

    def _call(self, call: ToolCall) -> Json:
        function = {"index": self._calls_sent, "name": call.name, "arguments": arguments_as_object(call)}
        self._calls_sent += 1
        return {"id": call.id, "function": function}


class _GenerateTranslator(_OllamaTranslator):
    report_key = "thinking_report"  # on this route, `thinking` holds the reasoning text

    def __init__(self, messages: Sequence[Message] = ()) -> None:
        super().__init__()
        self._messages = messages

    def _ending(self, end: Finished) -> Json:
        context = {"context": to_context([*self._messages, end.message])} if self._messages else {}
        return super()._ending(end) | context

    def message_fields(self, message: Message) -> Json:
        return {"response": message.content} | ({"thinking": message.reasoning} if message.reasoning else {})


def _whole_calls(end: Finished) -> tuple[ToolCall, ...]:
    """The reply's calls, without a last one that the token limit cut short."""
    calls = end.message.tool_calls
    return calls[:-1] if end.reason == "length" and calls and not calls[-1].is_whole else calls
