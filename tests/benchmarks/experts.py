"""Streamed experts beside the resident model: text, peak memory and speed, taking turns in one run.

cd tests && python -m benchmarks.experts [granite] [toy] [large-toy] [--rounds N] [--expert-cache-size SIZE]
"""

import argparse
import contextlib
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

import mlx_lm
import psutil

from support import toys
from support.harness import ServerProcess, user

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOYS = {  # their shapes, and the tokens of a reply
    "toy": ({"num_experts_per_tok": 4}, 200),
    "large-toy": ({"num_experts_per_tok": 8, "moe_intermediate_size": 512}, 24),
}
TOPIC = "The keeper climbed the stairs every evening, cleaned the lens and wrote the weather in his log. "


def granite():
    folder = Path(tempfile.gettempdir()) / "mlxserve-granite-4bit"
    if not folder.exists():
        mlx_lm.convert(GRANITE, str(folder), quantize=True, q_bits=4)
    return folder


def peak_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status")
    if status.exists():
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", status.read_text())[1])
    return psutil.Process(server.process.pid).memory_info().rss  # macOS reports no peak


def compare(model, folder, sentences, tokens, rounds, caches):
    common = ["--cache-size", 0, "--reply-reserve", 0]
    flags = {"resident": common}
    flags |= {f"cache {size}": [*common, "--stream-experts", "--expert-cache-size", size] for size in caches}
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(ServerProcess(folder, *words, timeout=900, stderr=subprocess.DEVNULL))
            for name, words in flags.items()
        }

        def ask(name, number):
            return servers[name].chat(
                [user(f"{TOPIC * sentences}Continue tale {number}.")], max_tokens=tokens
            )

        for path in folder.glob("*.safetensors"):
            path.read_bytes()
        warm = [{name: ask(name, number) for name in servers} for number in range(rounds)]
        streamed = [name for name in servers if name != "resident"]

        timings = warm[-1]["resident"]["timings"]
        print(f"{model}, resident: {peak_bytes(servers['resident']) / 1e6:.0f} MB, {timings}")
        for name in streamed:
            speeds, pairs = [], [(turn[name], turn["resident"]) for turn in warm]
            for phase in ("prompt", "predicted"):
                key = f"{phase}_per_second"
                ratios = [ours["timings"][key] / theirs["timings"][key] for ours, theirs in pairs]
                speeds.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
            print(
                f"{model}, {name}: "
                f"same text {all(ours.message == theirs.message for ours, theirs in pairs)}, "
                f"memory {peak_bytes(servers[name]) / peak_bytes(servers['resident']):.0%}, "
                f"prefill {speeds[0]}, decode {speeds[1]}, "
                f"hits {pairs[-1][0]['timings']['expert_hit_rate']:.0%}",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["granite", "toy"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--expert-cache-size", dest="cache", nargs="+", default=["0"])
    arguments = parser.parse_args()
    if "granite" in arguments.models:
        compare("granite", granite(), 1, 16, arguments.rounds, arguments.cache)
    for name in [name for name in TOYS if name in arguments.models]:
        shapes, tokens = TOYS[name]
        with tempfile.TemporaryDirectory() as scratch:
            folder = toys.build(Path(scratch), "moe", "runaway", num_experts=64, **shapes)
            compare(name, folder, 4, tokens, arguments.rounds, arguments.cache)


if __name__ == "__main__":
    main()
