"""How much memory MLX may use, and giving it back."""

import contextlib
import gc
from functools import cache

import mlx.core as mx

from mlxserve.system import host, macos

_POOL_LIMIT = 512 * 2**20
_STREAMING_POOL_LIMIT = 16 * 2**20
_SHARE_OF_RAM = 0.9


@cache
def capacity() -> int:
    return macos.gpu_working_set() or int(host.total_memory() * _SHARE_OF_RAM)


def cap_buffer_pool(*, streaming: bool) -> None:
    """MLX keeps freed buffers without bound. Streaming does better with that memory as page cache."""
    mx.set_cache_limit(min(_STREAMING_POOL_LIMIT if streaming else _POOL_LIMIT, capacity() // 32))


def release(*, collect: bool = False) -> None:
    if collect:
        gc.collect()
    with contextlib.suppress(RuntimeError):  # Metal reports here the failure of a pass that nobody awaits
        mx.synchronize()
    mx.clear_cache()
    if collect:
        host.trim_heap()


def probe() -> None:
    """After a failure: if the device itself is gone, this raises and the engine dies."""
    release()
    mx.eval(mx.ones(8).sum())


def default_cache_size(weight_bytes: int) -> int:
    return max(256 * 2**20, min(host.total_memory() // 5, (capacity() - weight_bytes) // 2))
