"""A full batch whose members keep changing, on a machine that it fills, with no --memory-limit."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from mlxserve.cache.grouping import MAX_SHARED_LENGTH
from support.harness import ANSWER, ServerProcess, assert_same_scores, filler, user
from support.memory_watch import WITHOUT_A_HEAP, MemoryWatch, needs_proc

RAM = 500 * 10**6
ON_A_SMALL_MACHINE = f"""
from mlxserve.system import host
host.total_memory = lambda: {RAM}
from mlxserve.cli import main
main()
"""


@needs_proc
def test_the_process_does_not_outgrow_the_machine(serve, toy):
    shape = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 128, "num_hidden_layers": 3}
    folder, flags = toy("plain", "runaway", **shape), ("--max-concurrency", 64, "--speculate", "off")
    options = {"command": [sys.executable, "-c", ON_A_SMALL_MACHINE], "env": os.environ | WITHOUT_A_HEAP}

    def ask(server, number):
        # The long ones hold all that they reserve. The others share buffers, which peak only when copied.
        length = MAX_SHARED_LENGTH if number < 12 else 60 if number < 40 else 240
        question = filler(length) + filler(20, str(number))
        budget = random.Random(number).randint(2, 70)
        return server.chat([user(question)], thinking_budget=budget, max_tokens=budget + 40, top_logprobs=5)

    with ServerProcess(folder, *flags, timeout=600, stderr=subprocess.DEVNULL, **options) as server:
        watch = MemoryWatch(server)
        with ThreadPoolExecutor(64) as pool:
            replies = list(pool.map(partial(ask, server), range(80)))
        print(f"The process grew by {watch.peak / RAM:.2f} of the RAM.")
        assert RAM / 2 < watch.peak <= RAM
    cold = serve(folder, cache_size=0)
    assert {reply.content for reply in replies} == {ANSWER} and replies[-1].cached
    for number in range(7, 80, 8):
        assert_same_scores(replies[number], ask(cold, number))
