"""Timers that tell the engine when it is idle, and notice when it stalls. None repeats in an idle server."""

import asyncio
from collections.abc import Callable

from mlxserve.engine.commands import Command, Save, Unload, UnloadEncoders
from mlxserve.system import host

# This is longer than an agent takes to run a quick tool, so saving the cache seldom delays a request.
QUIET_SECONDS_BEFORE_SAVING = 2.0
# One step must fit in this, and on a CPU that can take many minutes.
STALL_SECONDS = 300.0 if host.is_apple_silicon() else 3600.0


class IdleTimers:
    def __init__(
        self, send: Callable[[Command], None], idle_unload: float, unload: Unload | UnloadEncoders
    ) -> None:
        self._send, self._idle_unload, self._unload = send, idle_unload, unload
        self._timers: list[asyncio.TimerHandle] = []

    def start(self) -> None:
        self.cancel()
        call_later = asyncio.get_running_loop().call_later
        # Only chat models have a prompt cache to save.
        if isinstance(self._unload, Unload):
            self._timers.append(call_later(QUIET_SECONDS_BEFORE_SAVING, self._send, Save()))
        if self._idle_unload:
            self._timers.append(call_later(self._idle_unload, self._send, self._unload))

    def cancel(self) -> None:
        while self._timers:
            self._timers.pop().cancel()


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
