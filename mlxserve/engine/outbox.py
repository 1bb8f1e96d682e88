"""Outputs on their way to the event loop."""

import time
from collections.abc import Callable

from mlxserve.core.events import Done, Event, Failed, Finished, Progress, Started
from mlxserve.engine.commands import EngineOutput, RequestEvent

# Waking the event loop takes the GIL from the step, so very fast steps share one wake-up.
_SECONDS_BETWEEN_DELIVERIES = 0.025


class Outbox:
    def __init__(self, deliver: Callable[[list[EngineOutput]], None]) -> None:
        self._deliver = deliver
        self._outputs: list[EngineOutput] = []
        self._next_delivery = 0.0
        self._has_tokens = False

    def put(self, output: EngineOutput) -> None:
        """Add an output that is delivered at the next chance, however recent the last delivery was."""
        self._outputs.append(output)
        self._next_delivery = 0.0

    def put_event(self, request_id: str, event: Event | Progress | Done) -> None:
        output = RequestEvent(request_id, event, time.monotonic())
        if isinstance(event, Started | Finished | Done | Failed):
            self.put(output)
        else:
            self._outputs.append(output)
            self._has_tokens = True

    def flush_if_due(self) -> None:
        if time.monotonic() >= self._next_delivery:
            self.flush()

    def flush(self) -> None:
        if not self._outputs:
            return
        outputs, self._outputs = self._outputs, []
        self._deliver(outputs)
        self._next_delivery = time.monotonic() + _SECONDS_BETWEEN_DELIVERIES if self._has_tokens else 0.0
        self._has_tokens = False
