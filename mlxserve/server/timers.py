"""Timers that unload idle models, and notice when the engine stalls. None repeats in an idle server."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable

from mlxserve.system import host

# This is longer than an agent takes to run a quick tool, so saving the cache seldom delays a request.
QUIET_SECONDS_BEFORE_SAVING = 2.0
# One step must fit in this, and on a CPU that can take many minutes.
STALL_SECONDS = 300.0 if host.is_apple_silicon() else 3600.0


class IdleTimers:
    """One timer for each model, which runs while no request holds that model."""

    def __init__(self, unload: Callable[[str], None], idle_unload: float) -> None:
        self.in_use = Counter[str]()
        self._unload, self._usual_seconds = unload, idle_unload or math.inf
        self._seconds: dict[str, float] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def hold(self, model: str) -> None:
        self.in_use[model] += 1
        self._restart(model)

    def release(self, model: str) -> None:
        self.in_use -= Counter([model])
        self._restart(model)

    def keep_alive(self, model: str, seconds: float | None) -> None:
        """A duration lasts until it runs out or is replaced. Only 0 ends with the next request."""
        if seconds is not None:
            self._seconds[model] = seconds
        elif self._seconds.get(model) == 0:
            del self._seconds[model]
        self._restart(model)

    def seconds_left(self, model: str) -> float:
        timer = self._timers.get(model)
        return timer.when() - asyncio.get_running_loop().time() if timer else self._duration(model)

    def _duration(self, model: str) -> float:
        return self._seconds.get(model, self._usual_seconds)

    def _restart(self, model: str) -> None:
        if timer := self._timers.pop(model, None):
            timer.cancel()
        if model not in self.in_use and (seconds := self._duration(model)) < math.inf:
            self._timers[model] = asyncio.get_running_loop().call_later(seconds, self._expire, model)

    def _expire(self, model: str) -> None:
        del self._timers[model]
        self._seconds.pop(model, None)
        self._unload(model)


class StallWatch:
    """Reports a stall if the engine is busy and its heartbeat has not changed between two checks."""

    def __init__(
        self,
        heartbeat: Callable[[], int | None],
        has_requests: Callable[[], bool],
        on_stall: Callable[[], None],
    ) -> None:
        """`heartbeat` gives None while the engine waits for a command."""
        self._heartbeat, self._has_requests, self._on_stall = heartbeat, has_requests, on_stall
        self._next_check: asyncio.TimerHandle | None = None

    def expect_work(self) -> None:
        if not self._next_check:
            self._check_later(None)

    def _check_later(self, last_seen: int | None) -> None:
        self._next_check = asyncio.get_running_loop().call_later(STALL_SECONDS, self._check, last_seen)

    def _check(self, last_seen: int | None) -> None:
        heartbeat, self._next_check = self._heartbeat(), None
        if heartbeat is not None and heartbeat == last_seen:
            self._on_stall()
        elif heartbeat is not None or self._has_requests():
            self._check_later(heartbeat)
