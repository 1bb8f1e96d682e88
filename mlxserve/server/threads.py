"""Threads for work that is too slow for the event loop."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_FOR_LARGE_REQUESTS = ThreadPoolExecutor(2, "large")


def off_the_loop(work: Callable[[], T], *, is_large: bool) -> asyncio.Future[T]:
    """Run `work` in a thread.

    Large requests can take seconds, so they get their own pool, where they cannot delay small ones.
    """
    threads = _FOR_LARGE_REQUESTS if is_large else None
    return asyncio.get_running_loop().run_in_executor(threads, contextvars.copy_context().run, work)
