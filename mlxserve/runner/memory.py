"""How much memory MLX may use, and giving it back."""

import contextlib
import gc
from functools import cache

import mlx.core as mx

from mlxserve.config.settings import Settings
from mlxserve.system import host, macos

_STREAMING_POOL_LIMIT = 16 * 2**20
_SHARE_OF_RAM = 0.9


@cache
def machine_capacity() -> int:
    return macos.gpu_working_set() or int(host.total_memory() * _SHARE_OF_RAM)


def capacity(settings: Settings) -> int:
    limit = settings.memory_limit
    return machine_capacity() if limit is None else min(limit, machine_capacity())


def limit_allocator(capacity: int, pool: int, *, streaming: bool) -> None:
    """Left alone, MLX keeps freed buffers without bound, and allocates for work far ahead of the device.

    When experts are streamed, the pool of freed buffers is kept small, since that memory does more good as
    the system's page cache.
    """
    mx.set_cache_limit(min(pool, _STREAMING_POOL_LIMIT) if streaming else pool)
    mx.set_memory_limit(capacity)


def release(*, collect: bool = False) -> None:
    if collect:
        gc.collect()
    with contextlib.suppress(RuntimeError):  # Metal reports here the failure of a pass that nobody awaits
        mx.synchronize()
    mx.clear_cache()
    if collect:
        host.trim_heap()


def check_device() -> None:
    """Check the device after a failure. If the device itself is gone, this raises and the engine dies."""
    release()
    mx.eval(mx.ones(8).sum())


def default_cache_size(capacity: int, weight_bytes: int) -> int:
    return max(256 * 2**20, min(host.total_memory() // 5, (capacity - weight_bytes) // 2))
