"""Any rank but 0: it joins, and then carries out orders until it is told to stop or the link fails."""

import logging
import queue
import socket
import threading
import time
from collections.abc import Callable

from mlxserve.config.cluster import Topology, check_features
from mlxserve.engine.request import ModelSpec
from mlxserve.errors import EngineFailure, MlxserveError, first_line
from mlxserve.runner.cluster.joining import identity_of
from mlxserve.runner.cluster.link import Link, WrongKey
from mlxserve.runner.cluster.messages import (
    Farewell,
    Heartbeat,
    Hello,
    Load,
    Loaded,
    Message,
    Open,
    Opened,
    PlainOrder,
    Reclaim,
    Rest,
    Run,
)
from mlxserve.runner.cluster.rank import Rank
from mlxserve.runner.device import MlxDevice

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_CONNECT_SECONDS = 5.0
_SECONDS_FOR_A_VERDICT = 3.0


class Follower:
    def __init__(self, topology: Topology, device: MlxDevice) -> None:
        self._topology, self._device = topology, device
        self._link: Link | None = None
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._endings: queue.SimpleQueue[MlxserveError | None] = queue.SimpleQueue()

    def run(self, open_model: Callable[[], ModelSpec]) -> None:
        """MLX works on another thread, since nothing can interrupt its wait for a lost rank."""
        threading.Thread(target=self._work, args=(open_model,), name="mlx", daemon=True).start()
        failure = self._endings.get()
        if self._link and not self._link.has_ended.is_set():
            is_permanent = bool(failure) and not isinstance(failure, EngineFailure)
            self._link.send(Farewell(f"has stopped. {failure}" if failure else "was stopped", is_permanent))
        if failure:
            raise failure

    def stop(self) -> None:
        """A signal handler may call it."""
        self._endings.put(None)

    def _work(self, open_model: Callable[[], ModelSpec]) -> None:
        try:
            spec = open_model()
            check_features(spec.settings)
            hello = Hello(
                self._topology.rank, identity_of(spec.checkpoint, self._topology), self._device.capacity
            )
            link = self._link = self._connect()
            link.send(hello)
            link.listen(self._receive, self._heartbeat)
            self._device.wake()
            rank = Rank(self._topology, self._device, spec)
            while True:
                self._carry_out(self._orders.get(), rank, link)
        except Exception as error:
            if self._link and not isinstance(error, EngineFailure):
                time.sleep(_SECONDS_FOR_A_VERDICT)  # if another rank was lost, rank 0 is about to say which
            failure = EngineFailure(f"Its step failed: {first_line(error)}")
            self._endings.put(error if isinstance(error, MlxserveError) else failure)

    def _connect(self) -> Link:
        host, port = address = self._topology.address
        log.info("Rank %d is joining rank 0 at %s:%d", self._topology.rank, host, port)
        while True:
            try:
                return Link(
                    socket.create_connection(address, _CONNECT_SECONDS), self._topology.key, is_leader=False
                )
            except WrongKey:
                raise MlxserveError("Rank 0 has another MLXSERVE_CLUSTER_KEY.") from None
            except OSError:
                time.sleep(_RETRY_SECONDS)

    def _receive(self, message: Message) -> None:
        match message:
            case Farewell(None):
                self._endings.put(None)
            case Farewell(cause, is_permanent):
                self._endings.put(
                    (MlxserveError if is_permanent else EngineFailure)(f"Rank 0 {cause}".rstrip(".") + ".")
                )
            case Heartbeat():
                pass
            case _:
                self._orders.put(message)

    def _heartbeat(self) -> Heartbeat:
        return Heartbeat(self._device.active_bytes)

    def _carry_out(self, order: Message, rank: Rank, link: Link) -> None:
        if isinstance(order, Run):
            if order.state != rank.state:
                raise EngineFailure("It disagrees with rank 0 about what has been computed.")
            rank.runner.execute(order.step).result()
        elif isinstance(order, Open):
            link.send(Opened(rank.open(order)))
        elif isinstance(order, PlainOrder):
            rank.obey(order)
        if isinstance(order, Load):
            while not (abilities := rank.runner.load_slice()):
                pass
            link.send(self._heartbeat())
            link.send(Loaded(abilities))
        elif isinstance(order, Rest | Reclaim):
            link.send(self._heartbeat())
