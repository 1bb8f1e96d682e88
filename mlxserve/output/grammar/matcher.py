"""Which tokens a grammar allows next. The work is done in other processes: see `matcher_host`."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import numpy as np

from mlxserve.core.request import Grammar
from mlxserve.errors import MlxserveError, RequestError
from mlxserve.models.vocabulary import Vocabulary

_PROGRAM = Path(__file__).with_name("matcher_host.py")


def allowed_tokens(mask: bytes, size: int) -> np.ndarray:
    """One of llguidance's bit masks, as a boolean for each token."""
    return np.unpackbits(np.frombuffer(mask, np.uint8), count=size, bitorder="little").view(bool)


class Matcher:
    """One reply's place in its grammar. Its process ends when it is closed or dropped."""

    def __init__(self, link: Connection, grammar: Grammar) -> None:
        self._link, self._param = link, grammar.param
        self.first_mask = self._ask(grammar.source)[0]

    def advance(self, tokens: Sequence[int], draft: Sequence[int] = ()) -> list[bytes]:
        """The mask after `tokens`, then one after each token of `draft`, as far as the grammar allows it."""
        return self._ask((list(tokens), list(draft)))

    def close(self) -> None:
        self._link.close()

    def _ask(self, message: object) -> list[bytes]:
        try:
            self._link.send(message)
            answer: list[bytes] | str = self._link.recv()
        except (EOFError, OSError):
            answer = "it is too deep or too complex."
        if isinstance(answer, str):
            self.close()
            cause = re.sub(r"^at \d+\(\d+\): ", "", answer.strip().partition("\n")[0])[:300]
            problem = f"The schema in {self._param} cannot be used: {cause}"
            raise RequestError(problem, param=self._param, code="invalid_schema")
        return answer


class Matchers:
    """One vocabulary's host process. It starts at first use, and again if it has died."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._host: _Host | None = None

    def start(self, grammar: Grammar) -> Matcher:
        return Matcher(self._fork(), grammar)

    def can_compile(self, sources: Sequence[str]) -> list[bool]:
        """Whether each grammar compiles. If trying them crashes or hangs llguidance, all are said to.

        The whole grammar is then refused when its reply starts.
        """
        distinct = list(dict.fromkeys(sources))
        with self._fork() as link:
            try:
                link.send(distinct)
                verdicts = dict(zip(distinct, link.recv(), strict=True))
            except (EOFError, OSError):
                verdicts = {}
        return [verdicts.get(source, True) for source in sources]

    def close(self) -> None:
        """End the host process, as soon as no other thread is using it. The replies' own go on."""
        self._host = None

    def _fork(self) -> Connection:
        with self._lock:
            host = self._host
            if not (host and host.is_alive):
                host = self._host = _Host(self._vocabulary)
            return host.fork()


class _Host:
    def __init__(self, vocabulary: Vocabulary) -> None:
        if not (backend := getattr(vocabulary.tokenizer, "backend_tokenizer", None)):
            raise _unusable_tokenizer("it has no tokenizer.json.")
        self._link, theirs = Pipe()
        with theirs:
            # close_fds=False makes it a posix_spawn, not a fork of all the weights.
            command = [sys.executable, "-P", str(_PROGRAM)]
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), close_fds=False)
        weakref.finalize(self, _end, self._process)
        with _reporting_a_dead_host():
            self._link.send((backend.to_str(), len(vocabulary), sorted(vocabulary.stop_tokens)))
            if problem := self._link.recv():
                raise _unusable_tokenizer(problem.partition("\n")[0])

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> Connection:
        ours, theirs = Pipe()
        with theirs, _reporting_a_dead_host(), socket.socket(fileno=os.dup(self._link.fileno())) as outbox:
            socket.send_fds(outbox, [b"."], [theirs.fileno()])
            self._link.recv()  # macOS can lose a socket that is closed while it is on its way
        return ours


def _unusable_tokenizer(cause: str) -> RequestError:
    message = f"Structured output does not work with this model's tokenizer: {cause}"
    return RequestError(message, code="unsupported_parameter")


@contextlib.contextmanager
def _reporting_a_dead_host() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError) as error:
        raise MlxserveError("the process that follows schemas has ended. Try again.") from error


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
