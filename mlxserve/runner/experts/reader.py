"""Positioned reads from the checkpoint straight into the memory that MLX computes on."""

import contextlib
import os
import sys
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from mlxserve.errors import FilesChanged, MlxserveError
from mlxserve.models.files import Stamp
from mlxserve.runner.experts.layout import Stack

_THREADS = 8  # they wait for the disk, which is fastest with several reads in its queue
_LEAST_BYTES_PER_THREAD = 2**20  # below this, waking a thread costs more than a read from the page cache
_LEAST_READS_PER_THREAD = 64
_LONGEST_READ = 2**30

Read = tuple[Stack, int, memoryview]
"""A stack, its first expert to read, and the memory for that expert and any that follow it."""


class Reader:
    def __init__(self, files: Iterable[Path]) -> None:
        self._stamps = {file: Stamp.of(file) for file in set(files)}
        self._descriptors: dict[Path, int] = {}
        self._pool = ThreadPoolExecutor(_THREADS - 1, "experts")
        weakref.finalize(self, _close, self._descriptors)

    def read(self, reads: Sequence[Read], total_bytes: int) -> None:
        """Raises `FilesChanged` if what was read may not be the model's.

        A write changes a file's stamp before its bytes, so it is enough to look after reading.
        """
        files = {stack.file for stack, _, _ in reads}
        try:
            for file in files - self._descriptors.keys():
                self._descriptors[file] = os.open(file, os.O_RDONLY)
                if sys.platform == "linux":  # where reading ahead would fetch parts of other experts
                    os.posix_fadvise(self._descriptors[file], 0, 0, os.POSIX_FADV_RANDOM)
            self._read_in_parallel(reads, total_bytes)
        except OSError as error:
            _close(self._descriptors)  # old descriptors stay dead even if their disk is plugged in again
            raise MlxserveError(f"cannot read an expert from {min(files)}: {error.strerror}.") from error
        finally:
            for file in files:
                if Stamp.of(self._descriptors.get(file, file)) != self._stamps[file]:
                    raise FilesChanged(file)

    def _read_in_parallel(self, reads: Sequence[Read], total_bytes: int) -> None:
        shares = max(total_bytes // _LEAST_BYTES_PER_THREAD, len(reads) // _LEAST_READS_PER_THREAD)
        num_threads = max(1, min(_THREADS, len(reads), shares))
        size = -(-len(reads) // num_threads)
        others = [
            self._pool.submit(self._read_all, reads[i : i + size]) for i in range(size, len(reads), size)
        ]
        try:
            self._read_all(reads[:size])
        finally:
            if others:
                wait(others)  # even after a failure, no thread may go on writing
        for other in others:
            other.result()

    def _read_all(self, reads: Sequence[Read]) -> None:
        for stack, expert, target in reads:
            self._fill(target, stack.file, stack.offset + expert * stack.stride)

    def _fill(self, target: memoryview, file: Path, offset: int) -> None:
        while len(target):
            count = os.preadv(self._descriptors[file], [target[:_LONGEST_READ]], offset)
            if not count:
                raise MlxserveError(f"cannot read an expert from {file}: the file has been cut short.")
            target, offset = target[count:], offset + count


def _close(descriptors: dict[Path, int]) -> None:
    while descriptors:
        with contextlib.suppress(OSError):
            os.close(descriptors.popitem()[1])
