"""The timers. They only send commands, and none repeats while the server rests."""

import asyncio
from collections.abc import Callable

from mlxserve.engine.commands import Command, Save, Unload
from mlxserve.system import host

# Longer than an agent takes to run a quick tool, so that writing seldom meets a request.
QUIET_SECONDS_BEFORE_SAVING = 2.0
# One prefill chunk must fit in this, and on a CPU that can take many minutes.
STALL_SECONDS = 300.0 if host.is_apple_silicon() else 3600.0


class Timers:
    def __init__(
        self,
        send: Callable[[Command], None],
        heartbeat: Callable[[], int],
        on_stall: Callable[[], None],
        idle_unload: float,
    ) -> None:
        """`heartbeat` gives a number that changes whenever the engine gets something done."""
        self._send, self._heartbeat, self._on_stall, self._idle_unload = (
            send,
            heartbeat,
            on_stall,
            idle_unload,
        )
        self._timers: list[asyncio.TimerHandle] = []

    def work_begins(self) -> None:
        self._set((STALL_SECONDS, self._watch(self._heartbeat())))

    def work_ends(self) -> None:
        unloading = [(self._idle_unload, lambda: self._send(Unload()))] if self._idle_unload else []
        self._set((QUIET_SECONDS_BEFORE_SAVING, lambda: self._send(Save())), *unloading)

    def _watch(self, last_heartbeat: int) -> Callable[[], None]:
        return lambda: self._on_stall() if self._heartbeat() == last_heartbeat else self.work_begins()

    def _set(self, *timers: tuple[float, Callable[[], None]]) -> None:
        for timer in self._timers:
            timer.cancel()
        self._timers = [asyncio.get_running_loop().call_later(seconds, action) for seconds, action in timers]
