"""Anthropic's Messages API: a reply as content blocks, and the events that build them."""

from mlxserve.api.anthropic.errors import error_body
from mlxserve.api.anthropic.tool_input import ToolInputStream
from mlxserve.api.opaque_thought import encode_thought
from mlxserve.api.schemas.tools import arguments_as_object
from mlxserve.api.translator import Translator, named_event, report
from mlxserve.core.events import (
    AnswerDelta,
    ArgumentsDelta,
    CallStarted,
    Event,
    Failed,
    Finished,
    ReasoningDelta,
    Started,
)
from mlxserve.core.request import Json, ToolCall
from mlxserve.errors import RequestError

_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}


class MessagesTranslator(Translator):
    id_prefix = "msg_"

    def __init__(self, hides_thinking: bool) -> None:
        self._hides_thinking = hides_thinking
        self.may_inline = not hides_thinking
        self._open_block: str | None = None
        self._index = -1
        self._thought: list[str] = []
        self._input = ToolInputStream()

    def error(self, error: RequestError) -> Json:
        return error_body(error)

    def keep_alive(self) -> str:
        return named_event("ping")

    def stream(self, event: Event) -> str:
        match event:
            case Started(prompt_tokens, cached_tokens):
                usage = _input_usage(prompt_tokens, cached_tokens) | {"output_tokens": 0}
                return named_event("message_start", message=self._message([], usage))
            case ReasoningDelta(text):
                opening = self._ensure_block({"type": "thinking", "thinking": "", "signature": ""})
                self._thought.append(text)
                return opening + (
                    "" if self._hides_thinking else self._delta("thinking_delta", thinking=text)
                )
            case AnswerDelta(text):
                return self._ensure_block({"type": "text", "text": ""}) + self._delta("text_delta", text=text)
            case CallStarted(call_id, name):
                return self._close_block() + self._ensure_block(_tool_use(ToolCall(call_id, name, "{}")))
            case ArgumentsDelta(text):
                return self._input_delta(self._input.feed(text))
            case Finished():
                ending = named_event(
                    "message_delta", delta=_stop(event), usage=_usage(event), **report(event)
                )
                closing = self._close_block(is_cut=event.reason == "length")
                return closing + ending + named_event("message_stop")
            case Failed(error):
                return named_event("error", error=error_body(error)["error"])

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
        """The signature carries a hidden thought, so that the client sends it back.

        Otherwise it holds no text.
        """
        return encode_thought(thought if self._hides_thinking else "")

    def _ensure_block(self, block: Json) -> str:
        if block["type"] == self._open_block:
            return ""
        closing = self._close_block()
        self._open_block, self._index = block["type"], self._index + 1
        return closing + named_event("content_block_start", index=self._index, content_block=block)

    def _close_block(self, *, is_cut: bool = False) -> str:
        kind, self._open_block = self._open_block, None
        if not kind:
            return ""
        last_delta = ""
        if kind == "thinking":
            last_delta = self._delta("signature_delta", signature=self._signature("".join(self._thought)))
            self._thought = []
        elif kind == "tool_use":
            last_delta = self._input_delta(self._input.finish(is_cut=is_cut))
            self._input = ToolInputStream()
        return last_delta + named_event("content_block_stop", index=self._index)

    def _input_delta(self, text: str) -> str:
        return self._delta("input_json_delta", partial_json=text) if text else ""

    def _delta(self, kind: str, **fields: str) -> str:
        return named_event("content_block_delta", index=self._index, delta={"type": kind, **fields})


def _tool_use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments_as_object(call)}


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
