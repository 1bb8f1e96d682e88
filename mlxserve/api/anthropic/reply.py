"""Anthropic's Messages API: a reply as content blocks, and the events that build them."""

from mlxserve.api.anthropic.errors import error_body
from mlxserve.api.anthropic.tool_input import ToolInputStream
from mlxserve.api.opaque_thought import encode_thought
from mlxserve.api.schemas.tools import arguments_as_object
from mlxserve.api.translator import Translator, report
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
        self._open_block: Json = {}
        self._text: list[str] = []
        """All that the open block has been given, even if it was not sent."""
        self._input = ToolInputStream()
        self._blocks: list[Json] = []

    def error(self, error: RequestError) -> Json:
        return error_body(error)

    def keep_alive(self) -> str:
        return self.line({"type": "ping"})

    def chunks(self, event: Event) -> list[Json]:
        match event:
            case Started(prompt_tokens, cached_tokens):
                head = {"id": self.reply_id, "type": "message", "role": "assistant", "model": self.model}
                usage = _input_usage(prompt_tokens, cached_tokens) | {"output_tokens": 0}
                state: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
                return _event("message_start", message=head | state)
            case ReasoningDelta(text):
                opening = self._add({"type": "thinking", "thinking": "", "signature": ""}, text)
                return opening + (
                    [] if self._hides_thinking else self._delta("thinking_delta", thinking=text)
                )
            case AnswerDelta(text):
                return self._add({"type": "text", "text": ""}, text) + self._delta("text_delta", text=text)
            case CallStarted(call_id, name):
                block = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
                return self._close_block() + self._add(block, "")
            case ArgumentsDelta(text):
                self._text.append(text)
                return self._input_delta(self._input.feed(text))
            case Finished():
                ending = _event("message_delta", delta=_stop(event), usage=_usage(event), **report(event))
                return self._close_block(is_cut=event.reason == "length") + ending + _event("message_stop")
            case Failed(error):
                return _event("error", error=error_body(error)["error"])

    def collect(self, chunks: list[Json]) -> Json:
        start, *_, ending, _ = chunks
        fields = {key: value for key, value in ending.items() if key not in ("type", "delta")}
        return dict(start["message"] | {"content": self._blocks} | ending["delta"] | fields)

    def _signature(self, thought: str) -> str:
        """The signature carries a hidden thought, so that the client sends it back.

        Otherwise it holds no text.
        """
        return encode_thought(thought if self._hides_thinking else "")

    def _add(self, block: Json, text: str) -> list[Json]:
        """Give text to the open block, or else to `block` as a new one."""
        events = []
        if block["type"] != self._open_block.get("type"):
            events = self._close_block()
            events += _event("content_block_start", index=len(self._blocks), content_block=block)
            self._open_block = block
        self._text.append(text)
        return events

    def _close_block(self, *, is_cut: bool = False) -> list[Json]:
        block, text, events = dict(self._open_block), "".join(self._text), list[Json]()
        self._open_block, self._text = {}, []
        match block.get("type"):
            case None:
                return []
            case "thinking":
                block |= {
                    "thinking": "" if self._hides_thinking else text,
                    "signature": self._signature(text),
                }
                events = self._delta("signature_delta", signature=block["signature"])
            case "tool_use":
                block["input"] = arguments_as_object(ToolCall(block["id"], block["name"], text))
                events, self._input = self._input_delta(self._input.finish(is_cut=is_cut)), ToolInputStream()
            case "text":
                block["text"] = text
        events += _event("content_block_stop", index=len(self._blocks))
        self._blocks.append(block)
        return events

    def _input_delta(self, text: str) -> list[Json]:
        return self._delta("input_json_delta", partial_json=text) if text else []

    def _delta(self, kind: str, **fields: str) -> list[Json]:
        return _event("content_block_delta", index=len(self._blocks), delta={"type": kind, **fields})


def _event(kind: str, /, **fields: object) -> list[Json]:
    return [{"type": kind, **fields}]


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
