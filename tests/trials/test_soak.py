"""Long runs. `make stress` runs them at full size, and prints their figures."""

import io
import itertools
import json
import math
import random
import statistics
import subprocess
import sys
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import psutil
import pytest

import mlxserve
from harness import (
    ANSWER,
    TOLERANCE,
    TOOLS,
    ServerProcess,
    deltas,
    filler,
    first_thoughts,
    trial_size,
    until,
    user,
)
from mlxserve.engine.core import EngineCore
from mlxserve.system.host import is_macos

PATHS = [
    "/v1/chat/completions",
    "/v1/messages",
    "/v1/responses",
    "/api/chat",
    "/api/generate",
    "/v1/completions",
]
CONVERSATIONS = 12
CLIENTS = 32


def conversation(number):
    """A third are long enough for the disk cache."""
    return [
        {"role": "system", "content": filler(60 if number % 3 else 520, str(number % 6))},
        user(filler(5 + 7 * number, str(number))),
    ]


class Visitor:
    """The kinds of request in the soak. Each checks its own reply."""

    def __init__(self, server):
        self.server = server
        self.expected = [server.score(conversation(number)).top_logprobs for number in range(CONVERSATIONS)]

    def visit(self, seed):
        chance = random.Random(seed)
        kinds = {self.capped: 10, self.scored: 4, self.left: 2, self.cancelled: 1, self.hurried: 1}
        kinds |= {self.two_turns: 1, self.structured: 1}
        [kind] = chance.choices(list(kinds), list(kinds.values()))
        kind([conversation(chance.randrange(1, 3))[0], user(f"Question {seed}")], chance)
        return kind.__name__

    def scored(self, _, chance):
        """With any of another's state, a reply would have other log-probabilities."""
        number = chance.randrange(CONVERSATIONS)
        scores = self.server.score(conversation(number)).top_logprobs
        assert scores == pytest.approx(self.expected[number], abs=TOLERANCE)

    def capped(self, messages, chance):
        budget = chance.randrange(20)
        with self._open(messages, chance, thinking_budget=budget, stream=chance.random() < 0.5) as response:
            text = response.read().decode()
        report = {"budget": budget, "tokens": first_thoughts(budget)[1], "ended_by": "budget"}
        assert json.dumps(report, separators=(",", ":")) in text and ANSWER.split()[-1] in text

    def left(self, messages, chance):
        with self._open(messages, chance, stream=True) as response:
            assert response.status_code == 200 and next(response.iter_bytes())

    def cancelled(self, messages, _):
        stream, reply_id = self.server.start_thinking(messages)
        assert self.server.http.delete(f"/v1/requests/{reply_id}").status_code == 200
        assert list(stream)[-1]["error"]["code"] == "request_cancelled"

    def hurried(self, messages, _):
        stream, reply_id = self.server.start_thinking(messages)
        self.server.http.post(f"/v1/requests/{reply_id}/answer-now")
        chunks = list(stream)
        assert ("".join(deltas(chunks, "content")), chunks[-2]["thinking"]["ended_by"]) == (ANSWER, "client")

    def two_turns(self, messages, chance):
        for budget in chance.sample(range(20), 2):
            reply = self.server.chat(messages, thinking_budget=budget)
            assert (reply.reasoning, reply.reasoning_tokens, reply.content) == (
                *first_thoughts(budget),
                ANSWER,
            )
            messages = [*messages, reply.message, user("Why?")]

    def structured(self, messages, chance):
        shape = {"type": "json_schema", "schema": {"const": (number := chance.randrange(1000))}}
        reply = self.server.chat(
            messages, thinking_budget=3, response_format=shape, tools=TOOLS, tool_choice="none"
        )
        assert (reply.reasoning_tokens, json.loads(reply.content)) == (3, number)

    def _open(self, messages, chance, **fields):
        path, question = chance.choice(PATHS), messages[-1]["content"]
        prompt = f"{question}<think>\n" if path == "/v1/completions" else None
        body = {"messages": messages, "input": messages, "temperature": 0, **fields}
        return self.server.http.stream(
            "POST", path, json=body | {"prompt": question if path == "/api/generate" else prompt}
        )


def test_many_clients_over_all_apis(toy):
    total, parts, kinds = trial_size(160, 5000), trial_size(2, 5), Counter()
    flags = ["--max-concurrency", 8, "--cache-size", "2MB", "--disk-cache-size", "3MB", "--thinking"]
    with ServerProcess(toy("hybrid", "runaway"), *flags, stderr=subprocess.DEVNULL, timeout=600) as server:
        visitor, process = Visitor(server), psutil.Process(server.process.pid)

        def open_files():
            return process.num_fds() - len(process.net_connections())

        def usage_after(part):
            with ThreadPoolExecutor(CLIENTS) as pool:
                kinds.update(pool.map(visitor.visit, range(part, total, parts)))
            # Kept-alive connections close after five seconds, and by then the disk cache is written.
            until(lambda: all(link.status == psutil.CONN_LISTEN for link in process.net_connections()))
            assert not server.http.get("/v1/requests").json()["data"]
            return process.memory_info().rss / 1e6, process.num_threads(), open_files()

        memory, threads, files = zip(*map(usage_after, range(parts)), strict=True)
    print(f"\n{total} visits: {dict(kinds)}")
    print(f"after each {total // parts}: MB {[round(mb) for mb in memory]}, threads {threads}, files {files}")
    lazy = 8 if is_macos() else 0  # Metal starts threads and opens its shader cache as it goes
    assert max(memory) < 1.1 * memory[0]
    assert max(threads) <= threads[0] + 2 + lazy and max(files) <= files[0] + lazy


class Work:
    """What a call costs in lines of our code run and in bytes allocated. Unlike a time, neither is noisy."""

    def __init__(self, call):
        self.lines = 0
        tracemalloc.start()
        earlier = sys.gettrace()
        sys.settrace(self._trace)
        try:
            call()
        finally:
            sys.settrace(earlier)
            self.bytes = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()

    def _trace(self, frame, event, _):
        self.lines += event == "line"
        return (
            self._trace if frame.f_code.co_filename.startswith(str(Path(mlxserve.__file__).parent)) else None
        )


def test_a_long_hybrid_reply_keeps_a_flat_graph_and_a_constant_cost(serve, toy, monkeypatch):
    length, edges, works = trial_size(800, 20_000), [], []
    step, count = EngineCore._step, itertools.count(1)

    def measured_step(core, model):
        if next(count) % 5 or not model.scheduler.running:
            return step(core, model)
        works.append(Work(lambda: step(core, model)))
        for members in server.runner._batches._holding.values():
            mx.export_to_dot(graph := io.StringIO(), *members.batch.arrays())
            edges.append(graph.getvalue().count("->"))
        return True

    monkeypatch.setattr(EngineCore, "_step", measured_step)
    # Tokens are held until the end, since `Work` would also count what the event loop allocates for them.
    monkeypatch.setattr("mlxserve.engine.outbox._SECONDS_BETWEEN_DELIVERIES", math.inf)
    server = serve(toy("hybrid", "runaway"), speculate="off", timeout=1800)
    reply = server.chat(thinking_budget=length)
    steady = works[3:-3]  # the steps that begin and end a reply are of other kinds
    tenths = steady[: len(steady) // 10], steady[-len(steady) // 10 :]
    lines = [statistics.median(work.lines for work in tenth) for tenth in tenths]
    # The least, since the event loop's timers still run, and a list sometimes has to grow.
    allocated = [min(work.bytes for work in tenth) for tenth in tenths]
    print(f"\n{length} tokens: {max(edges)} pending edges at most")
    print(f"a step in the first and last tenth: {lines} lines of ours, {allocated} bytes allocated")
    assert (reply.reasoning_tokens, reply.content) == (length, ANSWER) and max(edges) < 50
    assert lines[1] <= lines[0] and allocated[1] <= 1.1 * allocated[0]
