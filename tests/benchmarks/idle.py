"""What an idle server costs, and how much of a model's memory unloading gives back.

cd tests && python -m benchmarks.idle [MODEL]
"""

import subprocess
import sys
import time

import psutil

from support.harness import ServerProcess, until

WATCHED_SECONDS = 20


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    with ServerProcess(model, "--idle-unload", WATCHED_SECONDS + 8, stderr=subprocess.DEVNULL) as server:
        process = psutil.Process(server.process.pid)
        server.chat(max_tokens=4)
        [weights] = server.http.get("/v1/status").json()["loaded"].values()
        time.sleep(4)
        resident = process.memory_info().rss
        print(f"idle: {process.cpu_percent(WATCHED_SECONDS):.2f}% of a core over {WATCHED_SECONDS} s")
        until(lambda: not server.http.get("/v1/status").json()["loaded"])
        freed = resident - process.memory_info().rss
        print(f"unloading freed {freed / 1e6:.0f} MB, {freed / weights:.0%} of the weights")


if __name__ == "__main__":
    main(*sys.argv[1:])
