"""A full batch whose members keep changing, on a machine that it fills, with no --memory-limit."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from harness import ANSWER, ServerProcess, filler, user
from memory_watch import MemoryWatch, needs_proc

RAM = 500 * 10**6
ON_A_SMALL_MACHINE = f"""
from mlxserve.system import host
host.total_memory = lambda: {RAM}
from mlxserve.cli import main
main()
"""


@needs_proc
def test_the_process_does_not_outgrow_the_machine(toy):
    shape = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 128, "num_hidden_layers": 3}
    flags = ("--max-concurrency", 64, "--speculate", "off")
    options = {"command": [sys.executable, "-c", ON_A_SMALL_MACHINE], "stderr": subprocess.DEVNULL}

    with ServerProcess(toy("plain", "runaway", **shape), *flags, timeout=600, **options) as server:

        def ask(number):
            question = filler(60 if number < 32 else 240) + filler(20, str(number))
            budget = random.Random(number).randint(2, 70)
            return server.chat([user(question)], thinking_budget=budget, max_tokens=200).content

        watch = MemoryWatch(server)
        with ThreadPoolExecutor(64) as pool:
            assert set(pool.map(ask, range(80))) == {ANSWER}
        print(f"The process grew by {watch.peak / RAM:.2f} of the RAM.")
        assert RAM / 2 < watch.peak <= RAM
