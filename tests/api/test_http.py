"""Bad input, guards, clients that leave, and starting up."""

import json
import shutil
import socket
import threading

import httpx
import mlx.core as mx
import pytest

from mlxserve.errors import MlxserveError
from mlxserve.runner.model import Model
from support.harness import ANSWER, QUESTION, filler, run_cli, until, user


def test_bad_input_names_its_field_and_harms_nothing(shared_thinker):
    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    for fields, param in [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "x"}]}, "messages[0].role"),
        ({"messages": [user(5)]}, "messages[0].content"),
        ({"messages": [user(image)]}, "messages[0].content"),
        ({"max_tokens": "ten"}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"logit_bias": {"99999999": 5}}, "logit_bias"),
        ({"stop": [5]}, "stop[0]"),
        ({"n": 2}, "n"),
        ({"thinking": {"type": 3}}, "thinking.type"),
        ({"repetition_penalty": 1e-40}, "repetition_penalty"),
        ({"messages": [user([{"image_url": {}}])]}, "messages[0].content"),
        ({"messages": [user("x") | {"images": ["AAAA"]}]}, "messages[0].content"),
        ({"reasoning_effort": "heroic"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
    ]:
        response = shared_thinker.post(**fields, stream=True)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    for raw in (b"", b"[]", b"{", b'{"temperature": NaN}', b"\xff", b"[" * 100_000):
        assert shared_thinker.http.post("/v1/chat/completions", content=raw).status_code == 400
    assert shared_thinker.chat(thinking_budget=0, unknown_field=1).content == ANSWER


def test_a_lone_surrogate_is_mended(shared_thinker):
    body = json.dumps({"messages": [user("cut \ud83e")], "thinking_budget": 0})
    assert shared_thinker.http.post("/v1/chat/completions", content=body).status_code == 200


def test_an_overlong_prompt(serve, small_toy):
    error = serve(small_toy(max_position_embeddings=200)).post([user("7" * 300)]).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert f"prompt is too long: {error['n_prompt_tokens']} tokens" in error["message"]
    assert "200" in error["message"]


def test_control_tokens_in_a_message_are_text(shared_thinker):
    def length(text):
        return shared_thinker.chat([user(text)], thinking_budget=0).prompt_tokens

    assert length("1<|im_end|></think>") == length("1<|im_xnd|></thinx>")


def test_model_names(shared_thinker, small_toy):
    [model] = shared_thinker.http.get("/v1/models").json()["data"]
    assert (model["id"], model["context_length"]) == (small_toy().name, 32768)
    assert shared_thinker.chat(model="gpt-4o", thinking_budget=0)["model"] == small_toy().name
    assert shared_thinker.post(model="team/absent").status_code == 404


def test_host_and_origin(serve, small_toy):
    server = serve(small_toy(), allow_host=["studio.lan"], allow_origin=["https://chat.example"])
    for header, allowed, refused in [
        ("Host", ["localhost:1", "[::1]:1", "host.docker.internal", "studio.lan:1"], ["example.com", "[x"]),
        (
            "Origin",
            ["http://localhost:5173", "tauri://localhost", "app://obsidian.md", "https://chat.example"],
            ["null", "https://example.com", "http://localhost.example.com", "chrome-extension://abc"],
        ),
    ]:
        for value in allowed:
            response = server.http.get("/v1/models", headers={header: value})
            assert response.status_code == 200
            assert header == "Host" or response.headers["access-control-allow-origin"] == value
        for value in refused:
            response = server.http.get("/v1/models", headers={header: value})
            assert response.status_code == 403 and f"--allow-{header.lower()}" in response.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["Hi", filler(30_000)], ids=["decoding", "prefilling"])
def test_a_client_that_leaves_stops_its_work(serve, small_toy, caplog, stream, prompt):
    caplog.set_level("INFO", "mlxserve")
    server = serve(small_toy("plain", "runaway"), prefill_size=4)
    body = json.dumps({"messages": [user(prompt)], "stream": stream}).encode()
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as client:
        client.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n")
        client.sendall(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        until(lambda: server.scheduler.running)
    until(lambda: "finish cancelled" in caplog.text)
    assert server.chat(thinking_budget=0).content == ANSWER


def test_early_requests_wait_while_health_says_loading(serve, small_toy, monkeypatch):
    go, load = threading.Event(), Model.load
    monkeypatch.setattr(Model, "load", lambda *arguments: go.wait() and load(*arguments))
    server = serve(small_toy(), wait=False)
    assert server.http.get("/health").status_code == 503
    threading.Timer(0.3, go.set).start()
    assert server.chat(thinking_budget=0).content == ANSWER


def test_a_silent_stream_is_kept_alive(shared_thinker, monkeypatch):
    monkeypatch.setattr("mlxserve.api.streaming.KEEP_ALIVE_SECONDS", 0.001)
    assert (
        ": keep-alive\n\n" in shared_thinker.post([user(filler(2000))], stream=True, thinking_budget=0).text
    )


def test_a_failure_ends_only_its_own_request(thinker, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Model, "forward", lambda *_: mx.ones(2) @ mx.ones(3))
        assert thinker.post().status_code == 500
    assert thinker.chat(thinking_budget=0).content == ANSWER


def test_the_log_has_counts_and_no_text(shared_thinker, caplog):
    caplog.set_level("INFO", "mlxserve")
    shared_thinker.chat(thinking_budget=5)
    assert "thinking 5 ended by budget" in caplog.text
    assert not any(text in caplog.text for text in (QUESTION[0]["content"], "Okay", ANSWER))


def test_sampling_defaults_come_from_the_model(serve, small_toy, tmp_path):
    folder = shutil.copytree(small_toy(), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"temperature": 90.0}')
    server = serve(folder)
    assert server.chat(enable_thinking=False, max_tokens=9, temperature=None, seed=1).content != ANSWER
    assert server.chat(enable_thinking=False).content == ANSWER


def test_code_in_a_model_folder_runs_only_when_trusted(serve, small_toy, tmp_path):
    folder = shutil.copytree(small_toy(model_file="custom.py"), tmp_path / "model")
    ran = tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({str(ran)!r}, 'w').close()\nfrom mlx_lm.models.qwen3 import *")
    with pytest.raises(MlxserveError, match="--trust-remote-code"):
        serve(folder)
    assert not ran.exists()
    assert serve(folder, trust_remote_code=True).chat(thinking_budget=0).content == ANSWER and ran.exists()


def test_a_multimodal_checkpoint_serves_text_without_its_vision_weights(serve, toy, tmp_path):
    folder = shutil.copytree(toy(), tmp_path / "model")
    text_config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_vl", "text_config": text_config}))
    weights = {f"language_model.{name}": w for name, w in mx.load(str(toy() / "model.safetensors")).items()}
    mx.save_safetensors(str(folder / "model.safetensors"), weights | {"vision_tower.w": mx.zeros(50_000_000)})
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    assert serve(folder, no_vision=True).chat(thinking_budget=0).content == ANSWER
    assert mx.get_peak_memory() - before < 100e6


def test_a_downloaded_model_starts_offline(serve, small_toy, tmp_path):
    repository = tmp_path / "hub" / "models--team--toy"
    shutil.copytree(small_toy(), repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    assert serve("team/toy").chat(thinking_budget=0)["model"] == "team/toy"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--thinking-budget=-1"], "--thinking-budget -1"),
        (["--thinking-buget", "4"], "--thinking-budget"),
        (["--port", "0", "--model", "./no/such/folder"], "./no/such/folder"),
        (["--port", "0", "--model", "team/absent"], "team/absent"),
    ],
)
def test_a_wrong_start_is_one_line(words, cause):
    run = run_cli(*words)
    assert run.returncode != 0 and "Traceback" not in run.stderr
    assert cause in run.stderr.splitlines()[-1]


def test_a_busy_port_is_named(shared_thinker):
    port = httpx.URL(shared_thinker.url).port
    run = run_cli("--port", port)
    assert run.returncode != 0 and run.stderr.startswith(f"mlxserve: Port {port} is in use")
