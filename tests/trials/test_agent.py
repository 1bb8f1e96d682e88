"""An agent's day under a tight limit: one long conversation, sub-agents, titles and restarts."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

from harness import ANSWER, TOOLS, ServerProcess, filler, trial_size, user
from memory_watch import MemoryWatch, needs_proc

TOKENS, TURNS, TURNS_BETWEEN_RESTARTS = trial_size((2400, 4, 2), (32_000, 32, 8))
HEADS = trial_size(32, 4)
BYTES_PER_TOKEN = 2 * 2 * HEADS * 128 * 4  # two layers of keys and values, in float32
MEMORY_LIMIT = int(trial_size(2, 1.5) * TOKENS * BYTES_PER_TOKEN)


class Conversation:
    def __init__(self, role, system_tokens):
        self.messages = [{"role": "system", "content": filler(system_tokens, role)}]
        self.known = self.misses = 0

    def turn(self, server, tokens, tag):
        self.messages.append(user(filler(tokens, tag)))
        reply = server.chat(self.messages, thinking_budget=4, max_tokens=40, tools=TOOLS)
        assert reply.content == ANSWER
        self.misses += reply.cached < self.known
        self.known = reply.prompt_tokens - 8  # the template drops the reasoning, and with it the suffix
        self.messages.append(reply.message)


def delegate(server, tag):
    helper = Conversation("sub-agent", 520)
    for step in range(trial_size(2, 3)):
        helper.turn(server, TOKENS // 64, f"{tag}, step {step}")
    return helper.misses


@needs_proc
def test_no_turn_misses_and_memory_stays_within_the_limit(toy):
    shape = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "head_dim": 128}
    folder = toy("hybrid", "thinker", "drops", num_hidden_layers=4, max_position_embeddings=2**16, **shape)
    main, misses, peaks = Conversation("agent", 600), 0, []
    for first in range(0, TURNS, TURNS_BETWEEN_RESTARTS):
        flags = ("--memory-limit", MEMORY_LIMIT, "--disk-cache-size", 3 * MEMORY_LIMIT)
        with ServerProcess(folder, *flags, timeout=900, stderr=subprocess.DEVNULL) as server:
            watch = MemoryWatch(server)
            for turn in range(first, first + TURNS_BETWEEN_RESTARTS):
                with ThreadPoolExecutor(4) as pool:
                    helpers = [pool.submit(delegate, server, (turn, n)) for n in range(2 * (turn % 2))]
                    title = pool.submit(server.score, [user(filler(120, f"A title for turn {turn}"))])
                    main.turn(server, (TOKENS - 800) // TURNS - 18, f"result {turn}")
                    misses += sum(helper.result() for helper in helpers)
                    title.result()
            peaks.append(watch.peak)
    megabytes = [round(size / 1e6) for size in (MEMORY_LIMIT, TOKENS * BYTES_PER_TOKEN, *peaks)]
    print("Limit, conversation and each server's peak, in MB:", *megabytes)
    assert main.known >= TOKENS and (main.misses, misses) == (0, 0)
    assert TOKENS * BYTES_PER_TOKEN < max(peaks) <= MEMORY_LIMIT
