"""Work that is too slow for the event loop. What may take seconds has threads of its own to wait for."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_slow_lane = ThreadPoolExecutor(2, "slow")


async def off_the_loop(work: Callable[[], T], *, may_be_slow: bool) -> T:
    return await asyncio.get_running_loop().run_in_executor(_slow_lane if may_be_slow else None, work)
