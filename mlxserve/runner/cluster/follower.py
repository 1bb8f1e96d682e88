"""Any rank but 0: it joins, and then carries out orders until it is told to stop or the link fails."""

import logging
import queue
import socket
import threading
import time
from collections.abc import Callable

from mlxserve.config.cluster import Topology, check_features
from mlxserve.engine.generate.request import LanguageModel
from mlxserve.errors import EngineFailure, MlxserveError, first_line
from mlxserve.runner.cluster.joining import NETWORK_ADVICE, identity_of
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
_SECONDS_TO_LEARN_THE_CAUSE = 3.0
_NOT_LISTENING = "It may not have started."


class Follower:
    def __init__(self, topology: Topology, device: MlxDevice) -> None:
        self._topology, self._device = topology, device
        self._link: Link | None = None
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._endings: queue.SimpleQueue[MlxserveError | None] = queue.SimpleQueue()

    def run(self, open_model: Callable[[], LanguageModel]) -> None:
        """MLX works on another thread, since nothing can interrupt its wait for a lost rank."""
        threading.Thread(target=self._work, args=(open_model,), name="mlx", daemon=True).start()
        failure = self._endings.get()
        if self._link and not self._link.has_ended.is_set():
            self._link.send(Farewell.of_failure(failure) if failure else Farewell("was stopped"))
        if failure:
            raise failure

    def stop(self) -> None:
        """This is safe to call from a signal handler."""
        self._endings.put(None)

    def _work(self, open_model: Callable[[], LanguageModel]) -> None:
        try:
            spec = open_model()
            check_features(spec.settings)
            identity = identity_of(spec.checkpoint, self._topology)
            hello = Hello(self._topology.rank, identity, self._device.capacity)
            link = self._link = self._connect()
            link.send(hello)
            link.listen(self._receive, self._heartbeat)
            self._device.wake()
            rank = Rank(self._topology, self._device, spec)
            while True:
                self._carry_out(self._orders.get(), rank, link)
        except Exception as error:
            if self._link and not isinstance(error, EngineFailure):
                # If another rank was lost, rank 0 is about to say which.
                time.sleep(_SECONDS_TO_LEARN_THE_CAUSE)
            failure = EngineFailure(f"Its step failed: {first_line(error)}")
            self._endings.put(error if isinstance(error, MlxserveError) else failure)

    def _connect(self) -> Link:
        host, port = address = self._topology.address
        log.info("Rank %d is joining rank 0 at %s:%d", self._topology.rank, host, port)
        causes: set[str] = set()
        while True:
            try:
                connection = socket.create_connection(address, _CONNECT_SECONDS)
                return Link(connection, self._topology.key, is_leader=False)
            except WrongKey:
                raise MlxserveError("Rank 0 has another MLXSERVE_CLUSTER_KEY.") from None
            except OSError as error:
                if (cause := error.strerror or str(error)) not in causes:
                    causes.add(cause)
                    advice = _NOT_LISTENING if isinstance(error, ConnectionRefusedError) else NETWORK_ADVICE
                    log.warning("Cannot reach rank 0 at %s:%d yet: %s. %s", host, port, cause, advice)
                time.sleep(_RETRY_SECONDS)

    def _receive(self, message: Message) -> None:
        match message:
            case Farewell(None):
                self._endings.put(None)
            case Farewell():
                self._endings.put(message.as_error(sender=0))
            case Heartbeat():
                pass
            case _:
                self._orders.put(message)

    def _heartbeat(self) -> Heartbeat:
        return Heartbeat(self._device.active_bytes)

    def _carry_out(self, order: Message, rank: Rank, link: Link) -> None:
        if isinstance(order, Run):
            if order.checksum != rank.checksum:
                raise EngineFailure("It disagrees with rank 0 about what has been computed.")
            rank.runner.execute(order.step).result()
        elif isinstance(order, Open):
            link.send(Opened(rank.open(order)))
        elif isinstance(order, Load):
            rank.handle(order)
            while not (abilities := rank.runner.load_slice()):
                pass
            link.send(self._heartbeat())
            link.send(Loaded(abilities))
        elif isinstance(order, Rest | Reclaim):
            rank.handle(order)
            link.send(self._heartbeat())  # so that rank 0 learns at once of the memory that was freed
        elif isinstance(order, PlainOrder):
            rank.handle(order)
