"""Models on demand, idling, memory, shutdown, access and operations."""

import itertools
import os
import re
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import mlx.core as mx
import psutil
import pytest

from mlxserve.errors import EngineFailure, MlxserveError
from mlxserve.runner.model import Model
from mlxserve.runner.runner import ModelRunner
from support.harness import ANSWER, QUESTION, ServerProcess, deltas, filler, run_cli, until, user


@pytest.fixture
def models_dir(toy, tmp_path):
    """One good model, one that fails to load, and two that are not chat models for us."""
    for name in ("second", "broken", "base", "alien"):
        shutil.copytree(toy("sliding"), tmp_path / "models" / "team" / name)
    (tmp_path / "models/team/broken/model.safetensors").write_bytes(b"not weights")
    (tmp_path / "models/team/base/chat_template.jinja").unlink()
    (tmp_path / "models/team/alien/config.json").write_text('{"model_type": "alien"}')
    return tmp_path / "models"


def loaded(server):
    return [model["name"] for model in server.http.get("/api/ps").json()["models"]]


def test_models_load_by_name_with_their_own_settings(serve, toy, models_dir):
    own = {"team/second": {"thinking_budget": 3, "aliases": ["small"]}}
    server = serve(toy(), models_dir=[models_dir], thinking_budget=5, per_model=own)
    names = [toy().name, "team/broken", "team/second"]
    listed = [model["id"] for model in server.http.get("/v1/models").json()["data"]]
    assert listed == [names[0], "small", *names[1:]]
    assert server.post(model="team/broken").status_code == 500
    for name, served, budget in [
        ("small", "team/second", 3),
        ("gpt-4o", toy().name, 5),
        ("team/second", "team/second", 3),
    ]:
        reply = server.chat(model=name)
        assert (reply["model"], reply.reasoning_tokens) == (served, budget)
    for name in ("team/absent", str(toy("hybrid")), "team/../team/second"):
        response = server.post(model=name)
        assert response.status_code == 404 and all(name in response.text for name in names)


def test_the_default_model_may_be_in_a_models_folder(serve, models_dir):
    for name in ("team/second", models_dir / "team" / "second"):
        listed = serve(name, models_dir=[models_dir]).http.get("/v1/models").json()["data"]
        assert [model["id"] for model in listed] == ["team/second", "team/broken"]


def test_a_swap_waits_for_the_running_request(serve, toy, models_dir, monkeypatch):
    monkeypatch.setattr("mlxserve.engine.memory.MAX_SHARE_FOR_SEVERAL_MODELS", 0)
    server = serve(toy("plain", "runaway"), models_dir=[models_dir])
    stream, _ = server.start_thinking(thinking_budget=100)
    assert server.chat(model="team/second", thinking_budget=0).content == ANSWER
    assert "".join(deltas(list(stream), "content")) == ANSWER and loaded(server) == ["team/second"]


@pytest.mark.parametrize("arch", ["hybrid", "hybrid_moe"])
def test_idling_frees_the_model_and_the_conversation_is_found_on_disk(serve, toy, arch):
    folder, opening = toy(arch), [user(filler(600))]
    before = mx.get_active_memory()
    server = serve(folder, idle_unload="0.3s", stream_experts="moe" in arch)
    first = server.chat(opening, thinking_budget=3)
    until(lambda: not loaded(server))
    assert mx.get_active_memory() - before < 50_000 and server.is_healthy()
    assert server.score([*opening, first.message, *QUESTION]).cached == first.total_tokens - 1


def leave_memory(server, monkeypatch, spare):
    weights = server.daemon.core.pool.ledger.weight_bytes
    monkeypatch.setattr(server.daemon.device, "capacity", weights + spare)


def test_memory_is_found_by_evicting_then_queueing_and_else_refused(serve, toy, monkeypatch, passes):
    server = serve(toy(), disk_cache_size=0, prewarm=False)
    server.score([user(filler(400, "old"))])
    leave_memory(server, monkeypatch, 1_600_000)
    passes.clear()
    replies = server.at_once(lambda number: server.score([user(filler(400, "abc"[number]))]), 3)
    assert [reply.content for reply in replies] == ["The answer is"] * 3
    kinds = [
        kind for kind, _ in itertools.groupby("prefill" if width > 8 else "decode" for _, width in passes)
    ]
    assert kinds == ["prefill", "decode"] * 3 and {rows for rows, _ in passes} == {1}, (
        "each waited for the last"
    )
    assert server.score([user(filler(400, "old"))]).cached < 100
    error = server.post([user(filler(3000))]).json()["error"]
    assert error["code"] == "insufficient_memory" and "the weights leave 1.5 MB" in error["message"]


def test_what_can_never_fit_is_refused_at_once_and_unloads_nothing(serve, toy, models_dir, monkeypatch):
    server = serve(toy("plain", "runaway"), models_dir=[models_dir], max_concurrency=1)
    stream, _ = server.start_thinking()
    leave_memory(server, monkeypatch, 2_000_000)
    for name in ("default", "team/second"):
        assert server.post([user(filler(3000))], model=name).json()["error"]["code"] == "insufficient_memory"
    assert (
        loaded(server)
        == [toy("plain", "runaway").name]
        == [each.model.name for each in server.daemon.core.pool.models]
    )
    stream.close()


def test_streams_go_on_while_a_model_loads_and_while_another_is_full(serve, toy, models_dir, monkeypatch):
    server, may_load = (
        serve(toy("plain", "runaway"), models_dir=[models_dir], max_concurrency=1),
        threading.Event(),
    )
    load_slice = ModelRunner.load_slice
    monkeypatch.setattr(ModelRunner, "load_slice", lambda runner: may_load.is_set() and load_slice(runner))
    with ThreadPoolExecutor(2) as pool:
        stream, _ = server.start_thinking()
        queued = pool.submit(server.chat, thinking_budget=0)
        until(lambda: server.scheduler.waiting)
        other = pool.submit(server.chat, model="team/second", thinking_budget=0)
        until(lambda: len(server.daemon.core.pool.models) == 2)
        [thinker] = server.scheduler.running.values()
        enough = len(thinker.tokens) + 10
        until(lambda: len(thinker.tokens) > enough)
        may_load.set()
        assert other.result().content == ANSWER and not queued.done()
        stream.close()
        assert queued.result().content == ANSWER


def test_the_queue_time_counts_from_arrival(thinker, monkeypatch):
    def slow_body():
        yield b'{"thinking_budget": 0, "messages": '
        time.sleep(0.3)
        yield b'[{"role": "user", "content": "Hi"}]}'

    assert thinker.http.post("/v1/chat/completions", content=slow_body()).json()["timings"]["queue_ms"] > 250
    [total] = re.findall(r"mlxserve_first_token_seconds_sum\S* (\S+)", thinker.http.get("/metrics").text)
    assert float(total) > 0.25


def test_the_clock_runs_on_a_thought_of_white_space(runaway):
    reply = runaway.chat(thinking_seconds=0, max_tokens=60, logit_bias={"32": 100})
    assert reply.ended_by == "time"


@pytest.mark.parametrize("stalls", [False, True])
def test_the_stall_watch_follows_the_progress_of_saving(serve, toy, monkeypatch, stalls):
    monkeypatch.setattr("mlxserve.server.timers.QUIET_SECONDS_BEFORE_SAVING", 0)
    released, slices = threading.Event(), itertools.count()

    def slow_save(_pool):
        released.wait(60 if stalls else 0.02)
        return next(slices) < 60

    monkeypatch.setattr("mlxserve.engine.pool.ModelPool.save_slice", slow_save)
    monkeypatch.setattr("mlxserve.server.timers.STALL_SECONDS", 0.4)
    server = serve(toy())
    server.chat(thinking_budget=0)
    if stalls:
        assert "stalled" in str(until(lambda: server.error))
    else:
        until(lambda: server.error or (server.is_healthy() and server.is_idle and next(slices) > 60))
        assert not server.error
    released.set()


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_thoughts_answer_and_saves_the_cache(toy, tmp_path, stop_signal):
    with ServerProcess(toy("plain", "runaway")) as server:
        stream, _ = server.start_thinking([user(filler(600))])
        server.process.send_signal(stop_signal)
        chunks = list(stream)
        assert ("".join(deltas(chunks, "content")), chunks[-2]["thinking"]["ended_by"]) == (
            ANSWER,
            "shutdown",
        )
        assert server.process.wait(30) == 0
    assert list((tmp_path / "home" / "cache").glob("*/span-*"))


def test_ctrl_c_reaches_the_whole_group_and_a_schema_still_answers(toy):
    with ServerProcess(toy("plain", "runaway"), process_group=0) as server:
        stream, _ = server.start_thinking(
            response_format={"type": "json_schema", "schema": {"const": "done"}}
        )
        helpers = psutil.Process(server.process.pid).children(recursive=True)
        os.killpg(server.process.pid, signal.SIGINT)
        assert "".join(deltas(list(stream), "content")) == '"done"'
        assert server.process.wait(30) == 0
    assert len(helpers) >= 2
    until(lambda: all(map(has_ended, helpers)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_draining_admits_nothing_and_is_bounded(serve, toy, monkeypatch):
    monkeypatch.setattr("mlxserve.daemon.DRAIN_SECONDS", 1)
    server = serve(toy(), speculate="off")
    endless = server.stream(enable_thinking=False, logit_bias={"97": 100})
    next(endless)
    server.daemon.stop()
    until(lambda: not server.is_healthy())
    assert server.post().status_code == 503
    assert list(endless)[-1]["error"]["code"] == "unavailable"


@pytest.mark.parametrize("fault", ["stalls", "loses its device"])
def test_an_engine_that_cannot_go_on_fails_its_requests_and_ends_the_server(serve, toy, monkeypatch, fault):
    monkeypatch.setattr("mlxserve.server.timers.STALL_SECONDS", 0.5)
    server, released = serve(toy()), threading.Event()
    monkeypatch.setattr(Model, "forward", lambda *_: (fault == "stalls" and released.wait()) / 0)
    monkeypatch.setattr("mlxserve.runner.memory.check_device", lambda: 1 / 0)
    assert server.post().status_code in (500, 503)
    assert isinstance(until(lambda: server.error), EngineFailure) and not server.is_healthy()
    released.set()


def test_an_api_key(serve, toy):
    server = serve(toy(), api_key="sesame")
    for path in ("/v1/models", "/api/tags", "/metrics", "/v1/status"):
        for headers, status in [
            ({}, 401),
            ({"Authorization": "Bearer sesam"}, 401),
            ({"Authorization": "bearer sesame", "Host": "studio.example"}, 200),
            ({"x-api-key": "sesame"}, 200),
        ]:
            assert server.http.get(path, headers=headers).status_code == status
    preflight = {"Origin": "http://localhost:1", "Access-Control-Request-Method": "POST"}
    assert server.http.options("/v1/chat/completions", headers=preflight).status_code == 200
    with pytest.raises(MlxserveError, match="--allow-no-api-key"):
        serve(toy(), host="0.0.0.0")


def test_both_loopback_addresses(thinker):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 here")
    assert thinker.http.get(f"http://[::1]:{httpx.URL(thinker.url).port}/health").status_code == 200


def test_metrics_status_and_doctor(thinker, toy, cli):
    thinker.chat(thinking_budget=5)
    metrics = thinker.http.get("/metrics").text
    assert f'mlxserve_tokens_total{{kind="reasoning",model="{toy().name}"}} 5.0' in metrics
    assert f"Loaded    {toy().name}" in cli("status", "--port", httpx.URL(thinker.url).port).stdout
    assert "thought for 8 tokens" in cli("doctor", "--model", toy(), "--port", 0).stdout
    doctor = run_cli("doctor", "--model", "team/absent", "--port", 0)
    assert doctor.returncode == 1 and "FAIL  Generation  team/absent is not downloaded" in doctor.stdout
