"""Long runs. `make stress` runs them at full size, and prints their figures."""

import contextlib
import io
import itertools
import json
import math
import operator
import os
import random
import shutil
import statistics
import sys
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import psutil
import pytest

import mlxserve
from mlxserve.engine.core import EngineCore
from mlxserve.system.host import is_macos
from support import drafter_toys, vision_toys
from support.embedding import RECORDED, loaded, recorded_vectors, rerank, vectors
from support.embedding import scores as rerank_scores
from support.encoder_toys import TEXTS
from support.harness import (
    ANSWER,
    TOLERANCE,
    TOOLS,
    Client,
    ServerProcess,
    deltas,
    filler,
    first_thoughts,
    trial_size,
    until,
    user,
)

PATHS = [
    "/v1/chat/completions",
    "/v1/messages",
    "/v1/responses",
    "/api/chat",
    "/api/generate",
    "/v1/completions",
]
CONVERSATIONS = 12
PICTURES = 3
CLIENTS = 32
MEMORY_LIMIT = "24MB"
PATIENCE = 600
# asyncio's pool and the one for large requests add a thread whenever all of theirs happen to be busy.
POOLED_THREADS = min(32, os.cpu_count() + 4)


def conversation(number):
    """A third are long enough for the disk cache."""
    return [
        {"role": "system", "content": filler(60 if number % 3 else 520, str(number % 6))},
        user(filler(5 + 7 * number, str(number))),
    ]


def about_a_picture(number):
    return [vision_toys.user(vision_toys.picture(number, (96, 64)), "What is it?")]


class Visitor:
    """The kinds of request in the soak. Each checks its own reply."""

    def __init__(self, server):
        self.server = server
        self.expected = [server.score(conversation(number)).top_logprobs for number in range(CONVERSATIONS)]
        self.expected_of_pictures = [self._see(about_a_picture(n)).top_logprobs for n in range(PICTURES)]
        self.kinds = {self.capped: 10, self.scored: 4, self.left: 2, self.seen: 2, self.encoded: 2}
        rare = [self.cancelled, self.hurried, self.two_turns, self.structured, self.drafted, self.paced]
        self.kinds |= dict.fromkeys([*rare, self.called, self.stored, self.too_long], 1)

    def visit(self, seed, kind=None):
        chance = random.Random(seed)
        kind = kind or chance.choices(list(self.kinds), list(self.kinds.values()))[0]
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

    def seen(self, messages, chance):
        """A known picture, or a new one that the tower has to encode."""
        if (number := chance.randrange(2 * PICTURES)) < PICTURES:
            scores = self._see(about_a_picture(number)).top_logprobs
            assert scores == pytest.approx(self.expected_of_pictures[number], abs=TOLERANCE)
        else:
            assert self._see([messages[0], *about_a_picture(chance.random())]).content == "The answer is"

    def encoded(self, _, chance):
        count = chance.randint(1, 3)
        if chance.random() < 0.5:
            found, expected = vectors(self.server, "bert", TEXTS[:count]), recorded_vectors("bert", count)
        else:
            found = rerank_scores(rerank(self.server, "bert_reranker", documents=TEXTS[:count]))
            expected = RECORDED["bert_reranker"]["scores"][:count]
        assert found == pytest.approx(expected, abs=2e-5)

    def drafted(self, messages, chance):
        budget = chance.randrange(8, 20)
        reply = self.server.chat(messages[1:], model="toy/mtp", thinking_budget=budget, max_tokens=60)
        assert (reply.reasoning, reply.reasoning_tokens, reply.content) == (*first_thoughts(budget), ANSWER)
        assert reply["timings"]["draft_n_accepted"]

    def paced(self, messages, chance):
        budget = chance.randrange(8, 14)
        wordings = {"thinking_opening_message": "{budget}:", "reasoning_budget_message": "Now."}
        reply = self.server.chat(messages, thinking_budget=budget, pace_thinking=True, **wordings)
        assert reply.reasoning.startswith(f"{budget}:\n") and reply.reasoning.endswith("\nNow.")
        assert (reply.ended_by, reply.content) == ("budget", ANSWER) and reply["thinking"]["tokens"] <= budget

    def called(self, messages, chance):
        """A required call, streamed."""
        shape = {"properties": {"n": {"const": (number := chance.randrange(1000))}}, "required": ["n"]}
        function = {"name": "count", "parameters": shape | {"type": "object", "additionalProperties": False}}
        fields = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
        chunks = self.server.stream(messages, thinking_budget=3, parallel_tool_calls=False, **fields)
        pieces = [call["function"] for calls in deltas(chunks, "tool_calls") for call in calls]
        assert pieces[0]["name"] == "count" and len(pieces) > 2
        assert json.loads("".join(piece["arguments"] for piece in pieces)) == {"n": number}

    def stored(self, messages, _):
        def respond(**fields):
            body = {"thinking_budget": 3, "temperature": 0, **fields}
            return self.server.http.post("/v1/responses", json=body).raise_for_status().json()

        first = respond(input=messages)
        second = respond(input="Why?", previous_response_id=first["id"])
        assert second["output"][-1]["content"][0]["text"] == ANSWER
        assert second["usage"]["input_tokens"] > first["usage"]["total_tokens"]

    def too_long(self, *_):
        """For the memory limit, though not for the context."""
        response = self.server.post([user("7" * 16_000)], model="toy/mtp")
        assert response.json()["error"]["code"] == "insufficient_memory"

    def _see(self, messages):
        fields = {"enable_thinking": False, "top_logprobs": 5, "max_tokens": 3}
        return self.server.chat(messages, model="toy/seer", **fields)

    def _open(self, messages, chance, **fields):
        path, question = chance.choice(PATHS), messages[-1]["content"]
        prompt = f"{question}<think>\n" if path == "/v1/completions" else None
        body = {"messages": messages, "input": messages, "temperature": 0, **fields}
        return self.server.http.stream(
            "POST", path, json=body | {"prompt": question if path == "/api/generate" else prompt}
        )


@pytest.fixture
def flags(tmp_path, seer, encoders):
    """Beside the default model, one that sees and one with an MTP head take turns in too little memory."""
    shutil.copytree(seer(), tmp_path / "models/toy/seer")
    drafter_toys.build_qwen3_5(tmp_path / "models/toy/mtp", "inline")
    (tmp_path / "home").mkdir(exist_ok=True)
    (tmp_path / "home/config.toml").write_text('[models."toy/mtp"]\nspeculate = "model"\n')
    return [
        *("--models-dir", tmp_path / "models", "--models-dir", encoders),
        *("--memory-limit", MEMORY_LIMIT, "--cache-size", "2MB", "--disk-cache-size", "3MB"),
        *("--max-concurrency", 8, "--thinking"),
    ]


class Usage(NamedTuple):
    memory: int
    threads: int
    files: int


def usage_at_rest(server, most=None):
    """A reply's threads and files outlive it by a moment, so this waits for usage to fall within `most`."""
    process = psutil.Process(server.process.pid)
    until(lambda: not server.http.get("/v1/requests").json()["data"])
    # The last few visits decide which models are in memory, and how long ago an unload trimmed the heap.
    server.http.post("/api/chat", json={"model": "toy/mtp"}).raise_for_status()
    for name in ("toy/mtp", "toy/seer", "bert", "bert_reranker"):
        server.http.post("/api/chat", json={"model": name, "keep_alive": 0}).raise_for_status()
    server.score(conversation(0))
    until(lambda: len(loaded(server)) == 1)
    server.http.close()  # or its connections would be kept alive
    server.http = Client(server.url, PATIENCE).http
    until(lambda: all(link.status == psutil.CONN_LISTEN for link in process.net_connections()))

    def usage():
        return Usage(process.memory_info().rss, process.num_threads(), process.num_fds())

    with contextlib.suppress(AssertionError):  # the caller's own assertion has the figures
        until(lambda: not most or all(map(operator.le, usage(), most)))
    return usage()


def test_many_clients_over_all_apis(toy, flags, tmp_path):
    total, parts, kinds = trial_size(140, 5000), trial_size(2, 5), Counter()
    with (
        (tmp_path / "log").open("w") as log,
        ServerProcess(toy("hybrid", "runaway"), *flags, stderr=log, timeout=PATIENCE) as server,
    ):
        visitor = Visitor(server)
        for seed, kind in enumerate(visitor.kinds, total):  # each imports or starts something the first time
            visitor.visit(seed, kind)

        def usage_after(part, most=None):
            with ThreadPoolExecutor(CLIENTS) as pool:
                kinds.update(pool.map(visitor.visit, range(part, total, parts)))
            return usage_at_rest(server, most)

        first = usage_after(0)
        lazy = 8 if is_macos() else 0  # Metal starts threads and opens its shader cache as it goes
        most = Usage(1.1 * first.memory, first.threads + POOLED_THREADS + lazy, first.files + lazy)
        memory, threads, files = zip(first, *(usage_after(n, most) for n in range(1, parts)), strict=True)
    megabytes = [round(size / 1e6) for size in memory]
    print(f"\n{total} visits: {dict(kinds)}")
    print(f"after each {total // parts}: MB {megabytes}, threads {threads}, files {files}")
    assert max(memory) <= most.memory and max(threads) <= most.threads and max(files) <= most.files
    assert "Traceback" not in (tmp_path / "log").read_text()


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
