"""The pages of a PDF. Each file is read once, by a process of its own.

Waiting for that must hold neither the event loop nor the threads that other requests need. So translating a
body stops with `HoldsPdf` at its first PDF, and `with_pdfs` does it again on a thread that may wait.
"""

import asyncio
import contextvars
import hashlib
import json
import signal
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from mlxserve.core import limits
from mlxserve.core.inline_data import UnreadableFile
from mlxserve.errors import MlxserveError

T = TypeVar("T")

_PROGRAM = Path(__file__).with_name("pdf_reader.py")
_THREADS = ThreadPoolExecutor(32, "pdf")  # more than readers, so that a file already read waits for none
_READERS = threading.Semaphore(4)
_BYTES_PER_RECORD = 512


class HoldsPdf(Exception):
    pass


class UnreadablePdf(UnreadableFile):
    def __init__(self, reason: str) -> None:
        super().__init__(f"is a PDF that {reason}")


class Page(NamedTuple):
    text: str
    scan: str | None
    """The page as a picture in base64, if its text does not say what is on it."""


class _Reading(NamedTuple):
    pages: tuple[Page, ...] = ()
    problem: str = ""

    @property
    def size(self) -> int:
        contents = sum(len(page.text) + len(page.scan or "") for page in self.pages)
        return contents + _BYTES_PER_RECORD * (1 + len(self.pages))


class _Readings:
    """Agents send a file again with every turn. Failures are kept too, since they can be the slowest."""

    def __init__(self) -> None:
        self._by_digest: OrderedDict[bytes, _Reading] = OrderedDict()
        self._size, self._lock = 0, threading.Lock()

    def of(self, content: bytes, deadline: float) -> _Reading:
        digest = hashlib.sha256(content).digest()
        reading = self._by_digest.get(digest)
        if not reading and time.monotonic() > deadline:
            return _Reading(problem=f"comes after others that took over {limits.ALL_PDFS_SECONDS} seconds")
        reading = reading or _read(content)
        with self._lock:
            self._size += 0 if self._by_digest.pop(digest, None) else reading.size
            self._by_digest[digest] = reading
            while self._size > limits.MAX_PDF_BYTES:
                self._size -= self._by_digest.popitem(last=False)[1].size
        return reading


@dataclass
class _Allowance:
    """What one request's PDFs may still take. A small body can hold thousands, each of many pages."""

    deadline: float
    size: int


_readings = _Readings()
_allowance = contextvars.ContextVar[_Allowance]("allowance")


async def with_pdfs(work: Callable[[], T]) -> T:
    def allowed() -> T:
        _allowance.set(_Allowance(time.monotonic() + limits.ALL_PDFS_SECONDS, limits.MAX_PDF_BYTES))
        return work()

    return await asyncio.get_running_loop().run_in_executor(_THREADS, contextvars.copy_context().run, allowed)


def pdf_pages(content: bytes) -> tuple[Page, ...]:
    if not (allowance := _allowance.get(None)):
        raise HoldsPdf
    reading = _readings.of(content, allowance.deadline)
    if reading.problem:
        raise UnreadablePdf(reading.problem)
    if reading.size > allowance.size:
        raise UnreadablePdf(f"takes the request's pages over {limits.MAX_PDF_BYTES >> 20} MB")
    allowance.size -= reading.size
    return reading.pages


def _read(content: bytes) -> _Reading:
    costs = (limits.PDF_CPU_SECONDS, limits.PDF_MEMORY_BYTES)
    sizes = (limits.MAX_PDF_PAGES, limits.MAX_PICTURES, limits.MAX_PDF_CHARACTERS)
    command = [sys.executable, "-P", str(_PROGRAM), *map(str, costs + sizes)]
    with _READERS:
        # close_fds=False makes it a posix_spawn, not a fork of all the weights.
        done = subprocess.run(command, input=content, capture_output=True, close_fds=False)
    if done.returncode == -signal.SIGPROF:
        return _Reading(problem=f"takes over {costs[0]} seconds or {costs[1] >> 20} MB to read")
    # Neither of these is the file's fault, so neither is remembered.
    if done.returncode == -signal.SIGKILL:
        raise MlxserveError("The system ended the process that was reading a PDF. Memory may be short.")
    if b"ModuleNotFoundError" in done.stderr or b"ImportError" in done.stderr:
        raise MlxserveError("Reading a PDF needs pypdfium2, which does not load. Install mlxserve again.")
    if done.returncode:
        return _Reading(problem="is damaged")
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    if isinstance(lines[0], str):
        return _Reading(problem=lines[0])
    return _Reading(tuple(Page(*line) for line in lines))
