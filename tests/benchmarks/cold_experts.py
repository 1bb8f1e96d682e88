"""Streamed experts from a cold disk, as a share of what that disk delivers with no model in the way.

cd tests && python -m benchmarks.cold_experts [MODEL] [--rounds N]

The model's files are dropped from the page cache before every pass, which needs Linux. By default the model
has random weights, and the experts of a 35B-A3B at 4 bits: 256 in a layer, of 1.8 MB each, 8 for a token.
They are stored as float32, since MLX's quantised product on a CPU is slower than any disk.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from mlxserve.system.host import load_fast_blas

load_fast_blas()

import mlx.core as mx  # noqa: E402

from mlxserve.config.settings import Settings  # noqa: E402
from mlxserve.models.checkpoint import Checkpoint  # noqa: E402
from mlxserve.runner.experts.reader import Reader  # noqa: E402
from mlxserve.runner.opening import open_model  # noqa: E402
from support.random_experts import random_model  # noqa: E402

SHAPES = {
    "hidden_size": 512, "moe_intermediate_size": 288, "num_hidden_layers": 6,
    "num_experts": 256, "num_experts_per_tok": 8, "vocab_size": 4096,
}  # fmt: skip
PROMPT, REPLY = 256, 12
BLOCK, THREADS = 2**20, 16


def drop_from_page_cache(files):
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_speed(files, size):
    """Bytes a second, for scattered blocks that are all asked for at once."""
    drop_from_page_cache(files)
    path = max(files, key=lambda each: each.stat().st_size)
    blocks = range(path.stat().st_size // BLOCK)
    chosen = random.sample(blocks, min(len(blocks), size // BLOCK))
    with path.open("rb", buffering=0) as file, ThreadPoolExecutor(THREADS) as pool:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)

        def read(share):
            buffer = bytearray(BLOCK)
            return sum(os.preadv(file.fileno(), [buffer], block * BLOCK) for block in share)

        began = time.perf_counter()
        total = sum(pool.map(read, (chosen[first::THREADS] for first in range(THREADS))))
        return total / (time.perf_counter() - began)


def streaming_speed(model, passes):
    """The bytes of experts that passes read, each beginning cold, and the seconds in all and in reading."""
    seconds, reading, read = 0, [], Reader.read

    def timed(*arguments):
        began = time.perf_counter()
        read(*arguments)
        reading.append(time.perf_counter() - began)

    for run in passes:
        drop_from_page_cache(model.checkpoint.weight_files)
        began = time.perf_counter()
        with mock.patch.object(Reader, "read", timed):
            run()
        seconds += time.perf_counter() - began
    return model.experts.take_counts()["bytes_read"], seconds, sum(reading)


def one_round(model):
    """For each phase, its speed and the disk's."""
    state, tokens = model.new_state(), mx.random.randint(0, model.vocabulary_size, (1, PROMPT + REPLY))
    steps = [tokens[:, at : at + 1] for at in range(PROMPT, PROMPT + REPLY)]
    phases = {
        "prefill": [lambda: model.prefill(tokens[:, :PROMPT], state)],
        "decode": [lambda step=step: mx.eval(model.forward(step, state.caches)) for step in steps],
    }
    speeds = {}
    for phase, passes in phases.items():
        size, seconds, reading = streaming_speed(model, passes)
        disk = disk_speed(model.checkpoint.weight_files, size)
        speeds |= {phase: (size / seconds, disk), f"{phase}, while it reads": (size / reading, disk)}
    return speeds


def measure(checkpoint, num_rounds):
    model = open_model(checkpoint, Settings(stream_experts=True))
    list(model.load())
    rounds = [one_round(model) for _ in range(num_rounds + 1)][1:]
    for phase in rounds[0]:
        shares = [ours / disk for ours, disk in (each[phase] for each in rounds)]
        disk = statistics.median(each[phase][1] for each in rounds)
        print(
            f"{phase}: {statistics.median(shares):.2f} ({min(shares):.2f} to {max(shares):.2f}) "
            f"of the disk's {disk / 1e6:.0f} MB/s"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as scratch:  # the system's may be in memory
        folder = arguments.model
        checkpoint = (
            Checkpoint.read("model", folder) if folder else random_model(Path(scratch), "qwen3_moe", **SHAPES)
        )
        measure(checkpoint, arguments.rounds)


if __name__ == "__main__":
    main()
