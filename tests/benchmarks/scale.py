"""The server's time and memory at a usual size and at ten times that, and how soon it refuses far more.

Requests go over HTTP to a toy of one layer, whose prefill needs no attention and so is linear. They are
timed as hits, so that the time is the server's own.

cd tests && python -m benchmarks.scale
"""

import json
import os
import subprocess
import tempfile
import time
import timeit
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, count
from pathlib import Path

from mlxserve.system.host import load_fast_blas

load_fast_blas()

import mlx.core as mx  # noqa: E402

from support import toys  # noqa: E402
from support.harness import CITY, QUESTION, Client, Server, ServerProcess, filler, user  # noqa: E402
from support.histories import TOKEN_BYTES, Store, text  # noqa: E402
from support.oversized import body_of, hostile_schemas, past_a_limit, tool, within_the_limits  # noqa: E402

CONTEXT = 131_072


def asking(server, messages, **fields):
    return lambda: server.chat(messages, max_tokens=1, enable_thinking=False, **fields)


def prompt(server, size):
    return asking(server, [user(filler(size))])


def history(server, size):
    roles = ("user", "assistant")
    return asking(server, [{"role": roles[n % 2], "content": filler(60, str(n))} for n in range(size + 1)])


def tools(server, size):
    return asking(server, QUESTION, tools=[tool(n, **CITY) for n in range(size)], tool_choice="required")


def storing(store):
    numbers = count()

    def store_and_find():
        store.turn("plain", tokens := text(512, next(numbers)))
        assert store.cached("plain", tokens) == 512

    return store_and_find


def entries_in_memory(_server, size):
    store_and_find = storing(Store(os.environ["MLXSERVE_HOME"], memory=size * 512 * TOKEN_BYTES, disk=0))
    for _ in range(size):
        store_and_find()
    return store_and_find


def entries_on_disk(_server, size):
    store = Store(Path(os.environ["MLXSERVE_HOME"]) / f"disk-{size}", memory=1)
    store.turn("plain", text(512, "first"))
    file = next(store.root.glob("*/*"))
    for number in range(size):
        file.with_name(f"span-{512 + number % 5000}-{number:032x}.safetensors").write_bytes(b"x" * 1000)
    store.disk = sum(store.files.values())
    store.start()
    return storing(store)


def measure(work):
    work()
    seconds = min(timeit.repeat(work, number=1, repeat=9))
    time.sleep(1)  # for the engine to free the last request's state
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1] + max(0, mx.get_peak_memory() - before)
    tracemalloc.stop()
    return seconds, peak


def growth(model):
    sizes = {prompt: 10_000, history: 100, tools: 50, entries_in_memory: 500, entries_on_disk: 5000}
    with Server(model, disk_cache_size=0, prewarm=False, timeout=600) as server:
        for work, size in sizes.items():
            (usual_time, usual_memory), (seconds, memory) = (
                measure(work(server, n)) for n in (size, 10 * size)
            )
            print(
                f"{work.__name__}, {size:,} to {10 * size:,}: "
                f"{1000 * usual_time:.2f} to {1000 * seconds:.2f} ms "
                f"({seconds / usual_time:.1f} times), memory {memory / usual_memory:.1f} times"
            )


def refusals(model):
    with ServerProcess(model, stderr=subprocess.DEVNULL) as server, ThreadPoolExecutor(1) as pool:
        other = Client(server.url)
        for name, path, fields, words in chain(past_a_limit(CONTEXT), within_the_limits(), hostile_schemas()):
            raw, waits, began = json.dumps(body_of(fields)).encode(), [], time.perf_counter()
            answer = pool.submit(server.http.post, path, content=raw)
            while not (waits and answer.done()):
                waits.append(timeit.timeit(other.is_healthy, number=1))
                time.sleep(0.01)
            assert words in answer.result().text, answer.result().text
            print(
                f"{name}, {len(raw) / 1e6:.1f} MB: refused in {time.perf_counter() - began:.2f} s, "
                f"and another client waited at most {max(waits):.2f} s"
            )


def main():
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MLXSERVE_HOME"] = scratch
        model = toys.build(Path(scratch) / "toy", num_hidden_layers=1, max_position_embeddings=CONTEXT)
        growth(model)
        refusals(model)


if __name__ == "__main__":
    main()
