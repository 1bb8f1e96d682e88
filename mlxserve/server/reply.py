"""One request on the event loop's side: the events that wait for its client, and its progress so far."""

import asyncio
from dataclasses import dataclass, replace
from typing import Literal

from mlxserve.chat.prompt import ChatPrompt
from mlxserve.core.events import Event, Finished, Progress, Started, ThinkingReport
from mlxserve.core.request import Json
from mlxserve.engine.generate.request import GenerationRequest
from mlxserve.server.frontend import Frontend


@dataclass(frozen=True)
class Arrival:
    """How a request came in."""

    time: float
    """The value of `time.monotonic` just before the body was read."""
    client: str
    is_large: bool


class Reply:
    def __init__(
        self, request: GenerationRequest, frontend: Frontend, prompt: ChatPrompt | None, arrival: Arrival
    ) -> None:
        self.id = request.id
        self.model = request.model
        self.request = request
        self.frontend = frontend
        self.prompt = prompt
        self.arrival = arrival
        self.state: Literal["waiting", "reading", "thinking", "answering"] = "waiting"
        self.thinking = ThinkingReport(request.thinking.budget, 0, None)
        self.time_limit: asyncio.TimerHandle | None = None
        self._started_at: float | None = None
        self._first_token_at: float | None = None
        self._events: list[Event] = []  # buffered, so that a slow reader never holds up the engine
        self._has_events = asyncio.Event()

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

    def put(self, event: Event, time: float) -> Event:
        """Queue an event for the client. Returns it as queued, with the timings added to a `Finished`."""
        if isinstance(event, Started):
            self.state, self._started_at = "reading", time
        elif isinstance(event, Finished):
            event = replace(event, timings=self._timings(event.timings, time) | event.timings)
        self._events.append(event)
        self._has_events.set()
        return event

    async def take(self, timeout: float | None) -> list[Event]:
        """The events since the last call: none if only `progress` changed, or after `timeout` seconds."""
        try:
            async with asyncio.timeout(timeout):
                await self._has_events.wait()
        except TimeoutError:
            return []
        self._has_events.clear()
        events, self._events = self._events, []
        return events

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
