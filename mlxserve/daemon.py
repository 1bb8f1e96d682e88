"""Puts the parts together and runs them: bind, serve, load, and drain on a signal."""

import asyncio
import contextlib
import json
import logging
import signal
import threading
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING

from mlxserve.api.app import create_app
from mlxserve.api.transport.server import HttpServer
from mlxserve.api.transport.sockets import listen, url_of
from mlxserve.config.settings import Settings
from mlxserve.engine.core import EngineCore
from mlxserve.errors import EngineFailure, MlxserveError, first_line
from mlxserve.models.table import ModelTable
from mlxserve.server.client import EngineClient
from mlxserve.server.registry import Registry
from mlxserve.system import host

if TYPE_CHECKING:
    from mlxserve.config.cluster import Topology
    from mlxserve.runner.cluster.leader import ClusterDevice

log = logging.getLogger(__name__)

# Together these must stay within the launchd agent's ExitTimeOut, after which the process is killed.
DRAIN_SECONDS = 20.0
_SAVE_SECONDS = 30.0

_EXAMPLE = {"messages": [{"role": "user", "content": "What is 17 * 23? Be brief."}]}


class Daemon:
    def __init__(self, settings: Settings, topology: "Topology | None" = None) -> None:
        """With a `topology`, this daemon is rank 0 of a cluster of Macs."""
        self._settings = settings
        self._listeners = listen(settings)
        self.url = url_of(*self._listeners[0].getsockname()[:2])
        host.load_fast_blas()
        # These import MLX, which must come after the BLAS library that it should use is loaded.
        from mlxserve.runner.device import MlxDevice
        from mlxserve.runner.loading import obstacle_to_loading, read_encoder_tokenizer, read_tokenizer
        from mlxserve.runner.vision.families import open_family

        host.raise_file_limit()
        self._loop = asyncio.new_event_loop()
        self.device = MlxDevice(settings)
        self.cluster = self._lead_cluster(topology) if topology else None
        self.core = EngineCore(
            self.cluster or self.device, lambda outputs: self._call_on_loop(self.engine.receive, outputs)
        )
        self.registry = Registry(
            ModelTable(settings, obstacle_to_loading), read_tokenizer, read_encoder_tokenizer, open_family
        )
        self.engine: EngineClient = EngineClient(
            settings, self.registry, self.core.send, lambda: self.core.heartbeat
        )
        if self.cluster:
            self.engine.ranks = self.cluster.ranks
            self.engine.absent_ranks = self.cluster.followers.absent
        self._stop_asked = asyncio.Event()

    def run(self) -> None:
        """Serve until `stop` or a signal. Raises the cause if the engine gave up first."""
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    def stop(self) -> None:
        self._call_on_loop(self._stop_asked.set)

    async def _serve(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for stop_signal in (signal.SIGINT, signal.SIGTERM):
                self._loop.add_signal_handler(stop_signal, self._stop_asked.set)
        log.info("Listening on %s", self.url)
        if self._settings.no_vision:
            log.info("--no-vision: vision weights are never loaded.")
        server = HttpServer(create_app(self.engine, self._settings))
        self.core.start()
        threading.Thread(target=self._open_default_model, name="download", daemon=True).start()
        serving = asyncio.create_task(server.serve(self._listeners))
        announcing = asyncio.create_task(self._announce())

        await _wait_for_first(self._stop_asked.wait(), self.engine.dead.wait())
        announcing.cancel()
        await self._shut_down(server, serving)

    async def _shut_down(self, server: HttpServer, serving: asyncio.Task[None]) -> None:
        failure, has_loaded = self.engine.failure, self.engine.started.is_set()
        if not failure:
            log.info("Stopping")
            self._stop_asked.clear()  # a second signal cuts the wait short
            await _wait_for_first(self.engine.drain(DRAIN_SECONDS), self._stop_asked.wait())
            self.engine.die(MlxserveError("The server is stopping."))
        server.closing.set()
        await serving
        can_save_cache = has_loaded and not isinstance(failure, EngineFailure)
        self.core.stop(_SAVE_SECONDS if can_save_cache else 0)
        if self.cluster:
            self.cluster.followers.close(failure)
        if failure:
            raise failure

    def _lead_cluster(self, topology: "Topology") -> "ClusterDevice":
        from mlxserve.runner.cluster.leader import ClusterDevice

        return ClusterDevice(self.device, topology, lambda error: self._call_on_loop(self.engine.die, error))

    def _open_default_model(self) -> None:
        try:
            model = self.registry.open_defaults().model
            if self.cluster:
                self.cluster.join(model)
            self._call_on_loop(self.engine.start, model)
        except MlxserveError as error:
            self._call_on_loop(self.engine.die, error)
        except Exception as error:
            self._call_on_loop(
                self.engine.die, MlxserveError(f"Cannot load {self._settings.model}: {first_line(error)}")
            )

    async def _announce(self) -> None:
        await self.engine.started.wait()
        if not self.engine.failure:
            key = " -H 'Authorization: Bearer YOUR_KEY'" if self._settings.api_key else ""
            log.info("Ready. Point a chat app at %s/v1, or try:", self.url)
            log.info("  curl %s/v1/chat/completions%s -d '%s'", self.url, key, json.dumps(_EXAMPLE))

    def _call_on_loop(self, function: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(function, *arguments)


async def _wait_for_first(*waits: Coroutine[None, None, object]) -> None:
    _, pending = await asyncio.wait(map(asyncio.create_task, waits), return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
