"""The server's own time for a token, late in a long reply against early in a fresh one.

The two replies take turns, so both meet the same noise. Before each step, a pass over a large array empties
the CPU's caches for both alike: otherwise the long reply's attention would do that to it alone.

cd tests && python -m benchmarks.long_reply
"""

import statistics
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

from mlxserve.system.host import load_fast_blas

load_fast_blas()

import mlx.core as mx  # noqa: E402

from mlxserve.engine.core import EngineCore  # noqa: E402
from mlxserve.engine.sizes import Workspace  # noqa: E402
from mlxserve.runner.model import Model  # noqa: E402
from support import toys  # noqa: E402
from support.harness import Server, until, user  # noqa: E402

LENGTH, COMPARED = 20_000, 1000


def main():
    own_seconds, model_seconds, ballast = defaultdict(list), [], np.ones(2**24, np.int32)
    step = EngineCore._step

    def left_out(function):
        def timed(*arguments):
            began = time.thread_time()
            result = function(*arguments)
            model_seconds.append(time.thread_time() - began)
            return result

        return timed

    def timed_step(core, model):
        upcoming = model.scheduler.schedule(Workspace())
        if len(model.scheduler.running) == 1 or not (upcoming and upcoming.draws and upcoming.chunks):
            return step(core, model)
        is_late = len(model.scheduler.running[upcoming.chunks[0].id].tokens) > LENGTH
        mx.synchronize()
        ballast.sum()
        model_seconds.clear()
        began = time.thread_time()
        step(core, model)
        own = time.thread_time() - began - sum(model_seconds)
        own_seconds[is_late].append(own)
        return True

    with tempfile.TemporaryDirectory() as scratch:
        model = toys.build(Path(scratch), "hybrid", "runaway")
        with (
            Server(model, speculate="off", disk_cache_size=0, reply_reserve=0, timeout=1800) as server,
            mock.patch.object(EngineCore, "_step", timed_step),
            mock.patch.object(Model, "forward", left_out(Model.forward)),
            mock.patch.object(mx, "async_eval", left_out(mx.async_eval)),
        ):
            server.scheduler.abilities = replace(server.scheduler.abilities, batches=False)
            stream, _ = server.start_thinking()
            [long_reply] = server.scheduler.running.values()
            until(lambda: len(long_reply.tokens) > LENGTH, 1800)
            server.chat([user("Another")], thinking_budget=COMPARED)
            stream.close()
    early, late = (statistics.median(own_seconds[is_late]) for is_late in (False, True))
    print(f"a token after {LENGTH:,} takes {late / early:.2f} times as long as one in the first {COMPARED:,}")


if __name__ == "__main__":
    main()
