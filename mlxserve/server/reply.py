"""A request for a reply, on the event loop's side: its prompt, and its progress so far."""

import asyncio
from dataclasses import replace
from typing import Literal

from mlxserve.chat.prompt import ChatPrompt
from mlxserve.config.settings import Preset
from mlxserve.core.events import Event, Finished, Progress, Started, ThinkingReport
from mlxserve.core.request import ChatRequest, Json
from mlxserve.engine.generate.request import GenerationRequest
from mlxserve.server.frontend import Frontend
from mlxserve.server.pending import Arrival, Pending
from mlxserve.server.registry import AnyFrontend

# Some templates, such as Gemma 4's, take time that grows with the square of the number of messages.
_LONGEST_QUICK_CONVERSATION = 200


def is_slow_to_prepare(chat: ChatRequest) -> bool:
    return chat.length > _LONGEST_QUICK_CONVERSATION or bool(chat.pictures)


class Reply(Pending[Event]):
    task = "chat"
    # `build` sets these four.
    frontend: Frontend
    request: GenerationRequest
    prompt: ChatPrompt | None
    thinking: ThinkingReport

    def __init__(self, asked: ChatRequest, id_prefix: str, arrival: Arrival) -> None:
        arrival = replace(arrival, is_large=arrival.is_large or is_slow_to_prepare(asked))
        super().__init__(id_prefix, asked.model, asked.keep_alive, arrival)
        self.asked, self.reads_files = asked, bool(asked.pictures)
        self.state: Literal["waiting", "reading", "thinking", "answering"] = "waiting"
        self.time_limit: asyncio.TimerHandle | None = None
        self._started_at: float | None = None
        self._first_token_at: float | None = None

    def build(self, frontend: AnyFrontend, preset: Preset | None) -> GenerationRequest:
        assert isinstance(frontend, Frontend)
        self.frontend = frontend.under(preset)
        self.request, self.prompt = self.frontend.build(self.id, self.asked)
        self.thinking = ThinkingReport(self.request.thinking.budget, 0, None)
        return self.request

    @property
    def progress(self) -> Json:
        return {
            "state": self.state,
            "thinking_tokens": self.thinking.tokens,
            "thinking_budget": self.thinking.budget,
            # If the request has no budget, `thinking_budget` is only the room that the token limit leaves.
            "has_budget": self.request.thinking.allowance.budget is not None,
        }

    def record_progress(self, progress: Progress, time: float) -> None:
        self.state = "thinking" if progress.is_thinking else "answering"
        self.thinking = progress.thinking
        self._first_token_at = self._first_token_at or time
        # Wake the reader, since a stream may report progress even when there is no new text.
        self._has_events.set()

    def record(self, event: Event, time: float) -> Event:
        """Returns the event as the client is to get it, with the timings added to a `Finished`."""
        if isinstance(event, Started):
            self.state, self._started_at, self.may_start_over = "reading", time, False
        elif isinstance(event, Finished):
            return replace(event, timings=self._timings(event.timings, time) | event.timings)
        return event

    def _timings(self, counts: dict[str, float], ended_at: float) -> dict[str, float]:
        started_at, first_token_at = self._started_at or ended_at, self._first_token_at or ended_at
        return {
            "queue_ms": round(1000 * (started_at - self.arrival.time), 1),
            "prompt_ms": round(1000 * (first_token_at - started_at), 1),
            "prompt_per_second": _rate(counts["prompt_n"], first_token_at - started_at),
            "predicted_ms": round(1000 * (ended_at - first_token_at), 1),
            # The first token comes from the prefill, so it does not count towards the decoding rate.
            "predicted_per_second": _rate(counts["predicted_n"] - 1, ended_at - first_token_at),
        }


def _rate(tokens: float, seconds: float) -> float:
    return round(tokens / seconds, 2) if tokens > 0 and seconds > 0 else 0.0
