"""The server's own time for a token, late in a long reply against early in a fresh one.

The two replies take turns, so both meet the same noise. Before each step, a pass over a large array empties
the CPU's caches for both alike: otherwise the long reply's attention would do that to it alone.

cd tests && python -m benchmarks.long_reply
"""

import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np

from mlxserve.system.host import load_fast_blas

load_fast_blas()

import mlx.core as mx  # noqa: E402
from mlxserve.engine.batch import Batch  # noqa: E402

import toys  # noqa: E402
from harness import Server, until, user  # noqa: E402
from mlxserve.cache.state import ModelState  # noqa: E402

LENGTH, COMPARED = 20_000, 1000


def main():
    own_seconds, model_seconds, ballast = defaultdict(list), [], np.ones(2**24, np.int32)
    step = Batch.step

    def left_out(function):
        def timed(*arguments):
            began = time.thread_time()
            result = function(*arguments)
            model_seconds.append(time.thread_time() - began)
            return result

        return timed

    def timed_step(batch):
        if len(server.scheduler.rows) == 1:
            return step(batch)
        mx.synchronize()
        ballast.sum()
        model_seconds.clear()
        began = time.thread_time()
        step(batch)
        own = time.thread_time() - began - sum(model_seconds)
        return own_seconds[len(batch.rows[0].tokens) > LENGTH].append(own)

    with tempfile.TemporaryDirectory() as scratch:
        model = toys.build(Path(scratch), "hybrid", "runaway", num_hidden_layers=2)
        with (
            Server(model, speculate="off", disk_cache_size=0, reply_reserve=0, timeout=1800) as server,
            mock.patch.object(Batch, "step", timed_step),
            mock.patch.object(ModelState, "forward", left_out(ModelState.forward)),
            mock.patch.object(mx, "async_eval", left_out(mx.async_eval)),
        ):
            server.scheduler.network.can_batch = False
            stream, _ = server.start_thinking()
            until(lambda: len(server.scheduler.rows[0].tokens) > LENGTH, 1800)
            server.chat([user("Another")], thinking_budget=COMPARED)
            stream.close()
    early, late = (statistics.median(own_seconds[is_late]) for is_late in (False, True))
    print(f"a token after {LENGTH:,} takes {late / early:.2f} times as long as one in the first {COMPARED:,}")


if __name__ == "__main__":
    main()
