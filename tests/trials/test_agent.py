"""An agent's day under a tight limit: one long conversation, sub-agents, titles and restarts."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

from support.harness import ANSWER, TOOLS, ServerProcess, assert_same_scores, filler, trial_size, user
from support.memory_watch import WITHOUT_A_HEAP, MemoryWatch, needs_proc

TOKENS, TURNS, TURNS_BETWEEN_RESTARTS = trial_size((2400, 4, 2), (32_000, 32, 8))
HEADS = trial_size(32, 4)
BYTES_PER_TOKEN = 2 * 2 * HEADS * 128 * 4  # two layers of keys and values, in float32
MEMORY_LIMIT = int(trial_size(2, 1.5) * TOKENS * BYTES_PER_TOKEN)


class Conversation:
    def __init__(self, role, system_tokens):
        self.messages = [{"role": "system", "content": filler(system_tokens, role)}]
        self.known = self.misses = 0

    def turn(self, server, tokens, tag, cold=None):
        self.messages.append(user(filler(tokens, tag)))
        fields = {"thinking_budget": 4, "max_tokens": 40, "tools": TOOLS, "top_logprobs": 5}
        reply = server.chat(self.messages, **fields)
        assert reply.content == ANSWER
        if cold:
            assert_same_scores(reply, cold.chat(self.messages, **fields))
        self.misses += reply.cached < self.known
        self.known = reply.prompt_tokens - 8  # the template drops the reasoning, and with it the suffix
        self.messages.append(reply.message)


def delegate(server, tag):
    helper = Conversation("sub-agent", 520)
    for step in range(trial_size(2, 3)):
        helper.turn(server, TOKENS // 64, f"{tag}, step {step}")
    return helper.misses


@needs_proc
def test_no_turn_misses_and_memory_stays_within_the_limit(serve, toy):
    shape = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "head_dim": 128}
    folder = toy("hybrid", "thinker", "drops", num_hidden_layers=4, max_position_embeddings=2**16, **shape)
    main, misses, peaks = Conversation("agent", 600), 0, []
    cold, environment = serve(folder, cache_size=0, timeout=900), os.environ | WITHOUT_A_HEAP
    for first in range(0, TURNS, TURNS_BETWEEN_RESTARTS):
        flags = ("--memory-limit", MEMORY_LIMIT, "--disk-cache-size", 3 * MEMORY_LIMIT)
        with ServerProcess(folder, *flags, timeout=900, env=environment, stderr=subprocess.DEVNULL) as server:
            watch = MemoryWatch(server)
            for turn in range(first, first + TURNS_BETWEEN_RESTARTS):
                with ThreadPoolExecutor(4) as pool:
                    helpers = [pool.submit(delegate, server, (turn, n)) for n in range(2 * (turn % 2))]
                    title = pool.submit(server.score, [user(filler(120, f"A title for turn {turn}"))])
                    is_checked = turn - first in (0, TURNS_BETWEEN_RESTARTS - 1)  # from disk, and from memory
                    main.turn(server, (TOKENS - 800) // TURNS - 18, f"result {turn}", is_checked and cold)
                    misses += sum(helper.result() for helper in helpers)
                    title.result()
            peaks.append(watch.peak)
    megabytes = [round(size / 1e6) for size in (MEMORY_LIMIT, TOKENS * BYTES_PER_TOKEN, *peaks)]
    print("Limit, conversation and each server's peak, in MB:", *megabytes)
    assert main.known >= TOKENS and (main.misses, misses) == (0, 0)
    assert TOKENS * BYTES_PER_TOKEN < max(peaks) <= MEMORY_LIMIT
