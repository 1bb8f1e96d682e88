"""Threads for work that is too slow for the event loop. What may take seconds waits only behind its kind."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

T = TypeVar("T")
Lane = Literal["quick", "large", "schema"]

_THREADS = {"quick": None, "large": ThreadPoolExecutor(2, "large"), "schema": ThreadPoolExecutor(4, "schema")}


def off_the_loop(work: Callable[[], T], lane: Lane) -> asyncio.Future[T]:
    """Cancelling the future drops work that has not begun."""
    return asyncio.get_running_loop().run_in_executor(_THREADS[lane], work)
