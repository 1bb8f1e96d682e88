"""Rank 0's view of the other ranks: letting them join, sending them orders, and noticing a fault."""

import logging
import queue
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from mlxserve.config.cluster import Topology
from mlxserve.errors import EngineFailure, MlxserveError
from mlxserve.runner.cluster.joining import first_difference
from mlxserve.runner.cluster.link import Link, WrongKey
from mlxserve.runner.cluster.messages import Farewell, Heartbeat, Hello, Message, Order

log = logging.getLogger(__name__)

_PARTING_SECONDS = 2.0


@dataclass(eq=False)
class JoinedRank:
    link: Link
    capacity: int
    memory_bytes: int = 0
    answers: queue.SimpleQueue[Message] = field(default_factory=queue.SimpleQueue)


class Followers:
    def __init__(self, topology: Topology, on_failure: Callable[[MlxserveError], None]) -> None:
        """The socket is bound at once, so that a busy port is reported before a download."""
        self._topology, self._on_failure = topology, on_failure
        self.by_rank: dict[int, JoinedRank] = {}
        self.failure: MlxserveError | None = None
        self.has_failed = threading.Event()
        self._failing = threading.Lock()
        self._is_closing = False
        host, port = topology.address
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._listener = socket.create_server(topology.address, family=family)
        except OSError as error:
            # After a restart, the interface may not be up yet.
            message = f"Rank 0 cannot listen on {host}:{port}, its address: {error.strerror}."
            raise EngineFailure(message) from None

    def absent(self) -> list[int]:
        """The ranks that have not joined yet. Any thread may call this."""
        return [rank for rank in range(1, self._topology.size) if rank not in self.by_rank]

    def wait_for_all(self, identity: dict[str, str]) -> None:
        with self._listener:
            while absent := self.absent():
                log.info("Waiting for rank %s", " and ".join(map(str, absent)))
                while not self._admit(identity):
                    pass
        self.by_rank = dict(sorted(self.by_rank.items()))

    def send(self, order: Order) -> None:
        if self.failure:
            raise self.failure
        for follower in self.by_rank.values():
            follower.link.send(order)

    @property
    def have_answered(self) -> bool:
        return not any(follower.answers.empty() for follower in self.by_rank.values())

    def answers(self) -> list[Message]:
        """Wait for one answer from each follower, in the order of their ranks."""
        answers = [follower.answers.get() for follower in self.by_rank.values()]
        if self.failure:
            raise self.failure
        return answers

    def fail(self, error: MlxserveError) -> MlxserveError:
        """Returns the first failure, which is the cause of the others."""
        with self._failing:
            if not self.failure:
                self.failure = error
                self.has_failed.set()
                self._on_failure(error)
                for follower in list(self.by_rank.values()):
                    follower.answers.put(Farewell())  # wakes a thread that is waiting in `answers`
            return self.failure

    def close(self, failure: MlxserveError | None) -> None:
        self._is_closing = True
        farewell = Farewell.of_failure(failure) if failure else Farewell()
        followers = [each for each in list(self.by_rank.values()) if not each.link.has_ended.is_set()]
        for follower in followers:
            follower.link.send(farewell)
        for follower in followers:  # closing first could make the system discard what was sent
            follower.link.has_ended.wait(_PARTING_SECONDS)

    def _admit(self, identity: dict[str, str]) -> bool:
        """Accept one connection, and say whether a rank joined.

        A peer without the key is only turned away.
        """
        connection, (host, *_) = self._listener.accept()
        try:
            link = Link(connection, self._topology.key, is_leader=True)
        except OSError:  # a rank may have timed out while rank 0 was downloading, and will connect again
            return False
        except WrongKey:
            log.warning("Turned away %s, which did not prove that it has the cluster's key.", host)
            return False
        if not isinstance(hello := link.receive(), Hello):
            log.warning("Turned away %s, which did not say which rank it is.", host)
            link.close()
            return False
        problem = first_difference(hello.identity, identity)
        if not problem and hello.rank in self.by_rank:
            problem = "has joined twice. Give each Mac its own rank"
        if problem:
            refusal = MlxserveError(f"Rank {hello.rank} {problem}.")
            link.send(Farewell.of_failure(refusal))
            raise refusal
        self.by_rank[hello.rank] = JoinedRank(link, hello.capacity)
        link.listen(partial(self._receive, hello.rank), Heartbeat)
        log.info("Rank %d has joined from %s", hello.rank, host)
        return True

    def _receive(self, rank: int, message: Message) -> None:
        follower = self.by_rank[rank]
        match message:
            case Heartbeat(memory_bytes):
                follower.memory_bytes = memory_bytes
            case Farewell():
                if not self._is_closing:
                    self.fail(message.as_error(sender=rank))
            case _:
                follower.answers.put(message)
