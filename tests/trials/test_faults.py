"""Injected faults: other requests are unharmed, and nothing stored is corrupted."""

import json
import random
import shutil
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from mlxserve.cache.tree import PrefixTree
from support.harness import (
    ANSWER,
    KINDS,
    TOLERANCE,
    ServerProcess,
    assert_matches_mlx_lm,
    deltas,
    filler,
    first_thoughts,
    until,
    user,
)
from support.injected import break_passes

LONG = [user(filler(700))]
DIES_WHILE_WRITING = """
import os, signal
from mlxserve import cli
from mlxserve.cache import folder
written = []
def write_some(file, tensors, metadata, write=folder.write_tensors):
    written.append(write(file, tensors, metadata))
    if len(written) == 2:
        file.truncate(100)
        os.kill(os.getpid(), signal.SIGKILL)
folder.write_tensors = write_some
cli.main()
"""


def send_raw(server, body):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.connect(("127.0.0.1", httpx.URL(server.url).port))
    raw = json.dumps({"temperature": 0, **body}).encode()
    return (
        client,
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b"
        % (len(raw), raw),
    )


@pytest.mark.parametrize("arch", KINDS)
def test_an_error_in_prefill_fails_only_that_request(serve, toy, arch, monkeypatch):
    server = serve(toy(arch, "runaway"))
    stream, reply_id = server.start_thinking()
    with monkeypatch.context() as patch:
        break_passes(patch, lambda inputs: inputs.shape[1] > 60)
        assert "[METAL]" in server.post(LONG).json()["error"]["message"]
    server.http.post(f"/v1/requests/{reply_id}/answer-now")
    assert "".join(deltas(list(stream), "content")) == ANSWER
    assert_matches_mlx_lm(server, toy(arch, "runaway"), LONG)


@pytest.mark.parametrize("arch", KINDS)
def test_an_error_in_mid_batch_loses_no_token_of_any_row(serve, toy, arch, monkeypatch, caplog):
    server, steps = serve(toy(arch), prefill_size=32), iter(range(10**6))
    break_passes(monkeypatch, lambda inputs: inputs.shape[0] > 1 and next(steps) == 9)
    replies = server.at_once(lambda number: server.chat([user("abc"[number])], thinking_budget=30), 3)
    assert "A batch failed" in caplog.text
    for tag, reply in zip("abc", replies, strict=True):
        assert (reply.reasoning, reply.content) == (first_thoughts(30)[0], ANSWER)
        assert_matches_mlx_lm(server, toy(arch), [user(tag), reply.message, user("Why?")])


def test_an_error_while_storing_leaves_the_cache_usable(serve, toy, monkeypatch):
    server, accounted = serve(toy("hybrid"), cache_size="1MB", prewarm=False), iter(range(10**6))
    account = PrefixTree._account
    with monkeypatch.context() as patch:
        patch.setattr(PrefixTree, "_thin", lambda *_: 1 / 0)
        patch.setattr(PrefixTree, "_account", lambda *both: (account(*both), 1 / (next(accounted) - 1)))
        assert [server.score([user(filler(300, tag))]).content for tag in "ab"] == ["The answer is"] * 2
    for tag in "abcda":
        assert_matches_mlx_lm(server, toy("hybrid"), [user(filler(300, tag))])


def test_a_failure_that_metal_reports_late_is_not_stored_and_not_fatal(thinker, toy, monkeypatch):
    def synchronize():
        raise RuntimeError("[METAL] Command buffer execution failed: Insufficient Memory")

    with monkeypatch.context() as patch:
        patch.setattr("mlx.core.synchronize", synchronize)
        assert thinker.post(LONG).status_code == 500
    assert assert_matches_mlx_lm(thinker, toy(), LONG).cached == 0


def test_a_sampler_that_cannot_be_made_fails_its_request_and_not_the_engine(thinker, monkeypatch):
    def refuse(*_):
        raise ValueError("no such penalty")

    monkeypatch.setattr("mlxserve.runner.sampling.make_repetition_penalty", refuse)
    assert "no such penalty" in thinker.post(repetition_penalty=1.1).text
    assert thinker.chat(thinking_budget=0).content == ANSWER


def test_a_kill_during_a_cache_write(serve, toy):
    with ServerProcess(toy(), command=[sys.executable, "-c", DIES_WHILE_WRITING]) as server:
        server.score(LONG)
        assert server.process.wait(60) == -9
    assert assert_matches_mlx_lm(serve(toy()), toy(), LONG).cached == 256


def test_two_servers_share_a_home(serve, toy, monkeypatch, caplog):
    monkeypatch.setattr("mlxserve.server.timers.QUIET_SECONDS_BEFORE_SAVING", 0)
    servers = [serve(toy("hybrid"), disk_cache_size="1500KB", cache_size="800KB") for _ in range(2)]

    def converse(server):
        return [server.score([user(filler(600, tag))]).top_logprobs for tag in "abcabcab"]

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(converse, servers)
    for scores in (first[3:], second[:5], second[3:]):
        assert sum(scores, []) == pytest.approx(sum(first[:5], []), abs=TOLERANCE)  # noqa: RUF017
    assert "the cache file" not in caplog.text and "Cannot write" not in caplog.text


def test_a_reader_that_stalls_holds_nobody_up(serve, toy, caplog):
    caplog.set_level("INFO", "mlxserve")
    server = serve(toy("plain", "runaway"), max_concurrency=1, speculate="lookup")
    client, request = send_raw(server, {"messages": [user("Hi")], "stream": True, "thinking_budget": 3000})
    with client:
        client.sendall(request)
        until(lambda: "thinking 3" in caplog.text)
        assert server.chat(thinking_budget=0).content == ANSWER


def test_a_reader_that_stalls_for_good_is_dropped_and_its_work_stopped(serve, toy, monkeypatch, caplog):
    caplog.set_level("INFO", "mlxserve")
    server = serve(toy("plain", "runaway", max_position_embeddings=2**20), speculate="off")
    server.daemon._listeners[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    monkeypatch.setattr("mlxserve.api.transport.server.CLIENT_TIMEOUT_SECONDS", 1)
    client, request = send_raw(server, {"messages": [user("Hi")], "stream": True})
    with client:
        client.sendall(request)
        until(lambda: "finish cancelled" in caplog.text)


@pytest.mark.parametrize("arch", ["hybrid", "sliding"])
def test_disconnects_at_every_stage(serve, toy, arch):
    server, chance = serve(toy(arch, "runaway"), max_concurrency=2, prefill_size=16), random.Random(0)

    def leave(plan):
        number, share_sent, pause = plan
        client, request = send_raw(
            server, {"messages": [user(filler(40 * (number % 5)))], "stream": number % 2 == 0}
        )
        with client:
            client.sendall(request[: int(len(request) * share_sent)])
            time.sleep(pause)

    plans = [
        (n, chance.choice([0.2, 0.95, 1, 1, 1, 1]), chance.choice([0, 0.005, 0.05, 0.3])) for n in range(40)
    ]
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(leave, plans))
    until(lambda: server.is_idle)
    assert_matches_mlx_lm(server, toy(arch, "runaway"), [user(filler(160))])


def test_swaps_and_unloads_race_requests(serve, toy, tmp_path, monkeypatch):
    monkeypatch.setattr("mlxserve.engine.memory.MAX_SHARE_FOR_SEVERAL_MODELS", 0)
    shutil.copytree(toy("hybrid"), tmp_path / "models" / "team" / "second")
    server = serve(toy(), models_dir=[tmp_path / "models"], idle_unload=0.01)

    def ask(number):
        time.sleep(number % 4 * 0.05)
        return server.chat(model=["default", "team/second"][number % 3 % 2], thinking_budget=number % 9)

    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(ask, range(16)))
    assert [(reply.reasoning_tokens, reply.content) for reply in replies] == [
        (n % 9, ANSWER) for n in range(16)
    ]
