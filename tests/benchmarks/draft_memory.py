"""Peak memory while a toy's MTP head drafts after a long prompt, by depth.

cd tests && python -m benchmarks.draft_memory

If the peak grows by the size of the head's cache with each step of depth, then that cache is being copied.
"""

import itertools
import tempfile
from pathlib import Path

import mlx.core as mx

from support import drafter_toys
from support.harness import Server, filler, user

CONTEXT, DEPTHS = 4000, (1, 2, 4)


def measure(target, depth):
    """The peak beyond what the reply held as it began, and the size of one layer's cache."""
    settings = {"speculate": "model", "draft_tokens": depth, "disk_cache_size": 0, "prewarm": False}
    with Server(target, **settings) as server:
        stream = server.stream([user(filler(CONTEXT))], thinking_budget=150)
        list(itertools.islice(stream, 5))
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        list(itertools.islice(stream, 30))
        peak = mx.get_peak_memory() - before
        [model] = server.daemon.core.pool.models
        stream.close()
        return peak, model.sizes.context.of_largest_layer(CONTEXT)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        target = drafter_toys.build_qwen3_5(Path(scratch, "target"), "inline", "runaway")
        for depth in DEPTHS:
            peak, cache = measure(target, depth)
            print(f"depth {depth}: {peak / 1e6:.2f} MB more, {peak / cache:.2f} times the head's cache")


if __name__ == "__main__":
    main()
