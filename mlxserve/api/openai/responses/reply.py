"""OpenAI's Responses API: a reply as output items, and the events that build them."""

import itertools
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mlxserve.api.opaque_thought import encode_thought
from mlxserve.api.openai.errors import error_body
from mlxserve.api.openai.responses.tools import ToolOrigin
from mlxserve.api.translator import Translator, report
from mlxserve.core.events import (
    AnswerDelta,
    ArgumentsDelta,
    CallStarted,
    Event,
    Failed,
    Finished,
    ReasoningDelta,
)
from mlxserve.core.request import Json, Message, ToolCall
from mlxserve.errors import PromptTooLong, RequestError


@dataclass(frozen=True)
class _TextKind:
    """The three kinds of streamed text differ only in their names."""

    item: str
    field: str
    part: str
    part_event: str
    text_event: str


_ANSWER = _TextKind("message", "content", "output_text", "content_part", "output_text")
_THOUGHT = _TextKind("reasoning", "content", "reasoning_text", "content_part", "reasoning_text")
_SUMMARY = _TextKind(
    "reasoning", "summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text"
)


class ResponsesTranslator(Translator):
    id_prefix = "resp_"

    def __init__(
        self,
        echoed: Json,
        origins: dict[str, ToolOrigin],
        as_summary: bool,
        save: Callable[[str, Message], bool] | None,
    ) -> None:
        """`echoed` holds the request fields that every response repeats. `save` stores the finished reply.

        A client that asks for a summary shows no other reasoning, so `as_summary` puts the whole thought
        there.
        """
        self._echoed = echoed
        self._origins = origins
        self._save = save
        self._is_stored = save is not None
        self._reasoning = _SUMMARY if as_summary else _THOUGHT
        self._created = int(time.time())
        self._sequence_numbers = itertools.count()
        self._items: list[Json] = []
        self._open: _TextKind | CallStarted | None = None
        self._text: list[str] = []

    def reports_in_stream(self, error: RequestError) -> bool:
        """Codex compacts its history only if this arrives inside a stream."""
        return isinstance(error, PromptTooLong)

    def opening(self) -> list[Json]:
        return self._event("created", response=self._response("in_progress")) + self._in_progress()

    def error(self, error: RequestError) -> Json:
        return error_body(error)

    def keep_alive(self) -> str:
        return self.line(*self._in_progress())

    def chunks(self, event: Event) -> list[Json]:
        match event:
            case ReasoningDelta(text):
                return self._add_text(self._reasoning, text)
            case AnswerDelta(text):
                return self._add_text(_ANSWER, text)
            case CallStarted():
                return self._close_item() + self._open_call(event)
            case ArgumentsDelta(text):
                return self._add_arguments(text)
            case Finished():
                closing = self._close_item(is_cut=event.reason == "length")
                # Store the reply before the client sees its end, or the next turn could arrive first.
                self._is_stored = self._save is not None and self._save(self.reply_id, event.message)
                response = self._final(event)
                return closing + self._event(response["status"], response=response)
            case Failed(error):
                self._is_stored = False
                failed = self._response("failed") | {"error": {"code": error.code, "message": str(error)}}
                return self._event("failed", response=failed)
        return []

    def collect(self, chunks: list[Json]) -> Json:
        """The last event holds all that came before it."""
        return dict(chunks[-1]["response"])

    def _in_progress(self) -> list[Json]:
        return self._event("in_progress", response=self._response("in_progress"))

    def _response(self, status: str) -> Json:
        head = {"id": self.reply_id, "object": "response", "created_at": self._created, "model": self.model}
        state = {"status": status, "output": self._items, "error": None, "store": self._is_stored}
        return head | self._echoed | state

    def _final(self, end: Finished) -> Json:
        is_cut = end.reason == "length"
        usage = {
            "input_tokens": end.usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": end.usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": end.usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": end.thinking.tokens},
            "total_tokens": end.usage.total_tokens,
        }
        details = {"usage": usage, "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None}
        return self._response("incomplete" if is_cut else "completed") | details | report(end)

    def _add_text(self, kind: _TextKind, text: str) -> list[Json]:
        events = []
        if kind is not self._open:
            events = self._close_item()
            self._open = kind
            events += self._item_event("added", self._text_item(kind, [], "in_progress"))
            events += self._part_event(kind, f"{kind.part_event}.added", part=_part(kind, ""))
        self._text.append(text)
        return events + self._part_event(kind, f"{kind.text_event}.delta", delta=text, **_logprobs(kind))

    def _close_item(self, *, is_cut: bool = False) -> list[Json]:
        kind, text = self._open, "".join(self._text)
        self._open, self._text = None, []
        if isinstance(kind, CallStarted):
            return self._close_call(ToolCall(kind.id, kind.name, text), is_cut=is_cut)
        return self._close_text(kind, text, "incomplete" if is_cut else "completed") if kind else []

    def _close_text(self, kind: _TextKind, text: str, status: str) -> list[Json]:
        events = self._part_event(kind, f"{kind.text_event}.done", text=text, **_logprobs(kind))
        events += self._part_event(kind, f"{kind.part_event}.done", part=_part(kind, text))
        item = self._text_item(kind, [_part(kind, text)], status)
        # Some clients send back only this field of a reasoning item.
        if kind is not _ANSWER:
            item["encrypted_content"] = encode_thought(text)
        return events + self._finish_item(item)

    def _text_item(self, kind: _TextKind, parts: list[Json], status: str) -> Json:
        own: Json = {"role": "assistant"} if kind is _ANSWER else {"summary": []}
        return {"id": self._item_id, "type": kind.item, "status": status} | own | {kind.field: parts}

    def _open_call(self, call: CallStarted) -> list[Json]:
        self._open = call
        return self._item_event("added", self._call_item(ToolCall(call.id, call.name, ""), "in_progress"))

    def _add_arguments(self, text: str) -> list[Json]:
        """A custom tool's input is one field of the arguments, so it is sent only once they are whole."""
        assert isinstance(self._open, CallStarted)
        self._text.append(text)
        if self._origin(self._open.name).is_custom:
            return []
        return self._call_event("function_call_arguments.delta", delta=text)

    def _close_call(self, call: ToolCall, *, is_cut: bool) -> list[Json]:
        item = self._call_item(call, "incomplete" if is_cut and not call.is_whole else "completed")
        if "input" in item:
            events = self._call_event("custom_tool_call_input.delta", delta=item["input"])
            events += self._call_event("custom_tool_call_input.done", name=item["name"], input=item["input"])
        else:
            events = self._call_event(
                "function_call_arguments.done", name=item["name"], arguments=call.arguments
            )
        return events + self._finish_item(item)

    def _call_item(self, call: ToolCall, status: str) -> Json:
        origin = self._origin(call.name)
        item = {"id": self._item_id, "call_id": call.id, "name": origin.name, "status": status}
        item |= {"namespace": origin.namespace} if origin.namespace else {}
        if origin.is_custom:
            given = call.arguments_object.get("input", call.arguments)
            text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            return item | {"type": "custom_tool_call", "input": text}
        return item | {"type": "function_call", "arguments": call.arguments}

    def _origin(self, name: str) -> ToolOrigin:
        return self._origins.get(name, ToolOrigin(name))

    def _call_event(self, name: str, /, **fields: Any) -> list[Json]:
        return self._event(name, item_id=self._item_id, output_index=len(self._items), **fields)

    @property
    def _item_id(self) -> str:
        return f"item_{self.reply_id.removeprefix(self.id_prefix)}_{len(self._items)}"

    def _finish_item(self, item: Json) -> list[Json]:
        event = self._item_event("done", item)
        self._items.append(item)
        return event

    def _item_event(self, stage: str, item: Json) -> list[Json]:
        return self._event(f"output_item.{stage}", output_index=len(self._items), item=item)

    def _part_event(self, kind: _TextKind, name: str, **fields: Any) -> list[Json]:
        place = {"item_id": self._item_id, "output_index": len(self._items), f"{kind.field}_index": 0}
        return self._event(name, **place, **fields)

    def _event(self, name: str, /, **fields: Any) -> list[Json]:
        return [{"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields}]


def _part(kind: _TextKind, text: str) -> Json:
    return {"type": kind.part, "text": text, **({"annotations": []} if kind is _ANSWER else {})}


def _logprobs(kind: _TextKind) -> Json:
    return {"logprobs": []} if kind is _ANSWER else {}
