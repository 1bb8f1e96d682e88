"""The first token after a restart against cold, and the server's own work on a hit as prompts grow.

cd tests && python -m benchmarks.cache
"""

import statistics
import tempfile
import time
from pathlib import Path

from mlxserve.system.host import load_fast_blas

load_fast_blas()

from support import toys  # noqa: E402
from support.harness import Server, filler, user  # noqa: E402

ROUNDS = 5


def conversation(tokens, tag):
    answer = {"role": "assistant", "content": filler(240)}
    return [
        message for turn in range(tokens // 500) for message in (user(filler(240, f"{tag}{turn}")), answer)
    ]


def first_token_ms(server, messages):
    started = time.perf_counter()
    server.chat(messages, max_tokens=1, enable_thinking=False)
    return 1000 * (time.perf_counter() - started)


def restart(model, scratch):
    for turn in range(ROUNDS):
        messages = [*conversation(8000, f"round {turn} "), user("Why?")]
        times = []
        for _ in ("cold", "restarted"):
            with Server(model, cache_dir=scratch, prewarm=False) as server:
                times.append(first_token_ms(server, messages))
        yield times


def own_work_ms(server, messages):
    """Until the stream opens, which is after rendering, tokenising, lookup and restore."""
    started = time.perf_counter()
    stream = server.stream(messages, max_tokens=1, enable_thinking=False)
    next(stream)
    elapsed = 1000 * (time.perf_counter() - started)
    list(stream)
    time.sleep(0.2)
    return elapsed


def main():
    with tempfile.TemporaryDirectory() as scratch:
        model = toys.build(Path(scratch) / "toy", "hybrid")
        cold, warm = zip(*restart(model, Path(scratch) / "cache"), strict=True)
        print(
            f"8,000 tokens: cold {statistics.median(cold):.0f} ms, restarted {statistics.median(warm):.0f} ms"
        )
        with Server(model, disk_cache_size=0, prewarm=False, timeout=600) as server:
            for tokens in (3000, 30_000):
                messages = [*conversation(tokens, ""), user("Why?")]
                first_token_ms(server, messages)
                median = statistics.median(own_work_ms(server, messages) for _ in range(2 * ROUNDS + 1))
                print(f"{tokens:,} tokens: {median:.1f} ms of our own work on a hit")


if __name__ == "__main__":
    main()
