"""Threads for work that is too slow for the event loop."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_FOR_LARGE_REQUESTS = ThreadPoolExecutor(2, "large")


def off_the_loop(work: Callable[[], T], *, is_large: bool) -> asyncio.Future[T]:
    """Large requests can take seconds, so they wait behind each other and hold up nothing else."""
    threads = _FOR_LARGE_REQUESTS if is_large else None
    return asyncio.get_running_loop().run_in_executor(threads, contextvars.copy_context().run, work)
