"""The socket between rank 0 and another rank. We use our own, since waiting inside MLX keeps a core busy.

Heartbeats pass only on these sockets. So a cut cable between two other ranks, or a GPU that hangs while its
process lives, shows only as a stalled engine, and no rank can be named.

The key decides only who may join. What follows is plain JSON, and MLX's own link has no key at all.
"""

import contextlib
import hmac
import secrets
import socket
import threading
from collections.abc import Callable

from mlxserve.runner.cluster.messages import Farewell, Heartbeat, Message, decode, encode

HEARTBEAT_SECONDS = 5.0
SILENCE_SECONDS = 30.0
_HANDSHAKE_SECONDS = 5.0
_TOKEN_BYTES = 32


class WrongKey(Exception):
    pass


class Link:
    def __init__(self, connection: socket.socket, key: str, *, is_leader: bool) -> None:
        """Each side proves that it has the key, which is never sent. Raises OSError or WrongKey."""
        self._socket, self._input = connection, connection.makefile("rb")
        self._sending = threading.Lock()
        self.has_ended = threading.Event()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(_HANDSHAKE_SECONDS)
        try:
            self._authenticate(key.encode(), is_leader)
        except BaseException:
            self.close()
            raise
        connection.settimeout(SILENCE_SECONDS)

    def send(self, message: Message) -> None:
        """A failure is ignored here, since the listening thread will find it and report it."""
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(encode(message))

    def receive(self) -> Message:
        """If the link has failed, this returns a farewell that says how."""
        try:
            line = self._input.readline()
            return decode(line) if line.endswith(b"\n") else Farewell("has gone away")
        except TimeoutError:
            return Farewell(f"has not answered for {SILENCE_SECONDS:g} seconds")
        except OSError as error:
            return Farewell(f"has gone away ({error.strerror})")
        except ValueError:
            return Farewell("sent a message that this version cannot read")

    def listen(self, on_message: Callable[[Message], None], heartbeat: Callable[[], Heartbeat]) -> None:
        """Read and send heartbeats on new threads, which go on while MLX waits. A farewell ends them."""

        def read() -> None:
            while not self.has_ended.is_set():
                on_message(message := self.receive())
                if isinstance(message, Farewell):
                    self.has_ended.set()

        def beat() -> None:
            while not self.has_ended.wait(HEARTBEAT_SECONDS):
                self.send(heartbeat())

        for work in (read, beat):
            threading.Thread(target=work, name="link", daemon=True).start()

    def close(self) -> None:
        self._input.close()
        self._socket.close()

    def _authenticate(self, key: bytes, is_leader: bool) -> None:
        """Rank 0 gives its proof only to a peer that has already given a valid one."""
        ours = secrets.token_bytes(_TOKEN_BYTES)
        self._socket.sendall(ours)
        theirs = self._read_token()
        challenges = ours + theirs if is_leader else theirs + ours
        of_leader, of_follower = (hmac.digest(key, role + challenges, "sha256") for role in (b"0", b"n"))
        if not is_leader:
            self._socket.sendall(of_follower)
        is_proven = hmac.compare_digest(self._read_token(), of_follower if is_leader else of_leader)
        if is_leader:
            self._socket.sendall(of_leader if is_proven else bytes(_TOKEN_BYTES))
        if not is_proven:
            raise WrongKey

    def _read_token(self) -> bytes:
        if len(token := self._input.read(_TOKEN_BYTES)) < _TOKEN_BYTES:
            raise ConnectionResetError
        return token
