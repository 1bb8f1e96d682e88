"""A reply that was cut is an error on every API, and no stream stays silent."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.apis import APIS
from support.harness import QUESTION, until

PATHS = [
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/messages",
    "/v1/responses",
    "/api/chat",
    "/api/generate",
]
SIGNS_OF_SUCCESS = ['"finish_reason":"', "message_stop", "response.completed", '"done":true']


def endless(path, *, stream):
    prompt = {"input": "Hi"} if path == "/v1/responses" else {"messages": QUESTION, "prompt": "Hi"}
    return prompt | {"logit_bias": {ord("a"): 100}, "enable_thinking": False, "stream": stream}


def running(server):
    return server.http.get("/v1/requests").json()["data"]


def assert_fails_with(code, text):
    last = json.loads([line for line in text.splitlines() if "{" in line][-1].removeprefix("data: "))
    error = last.get("response", last)["error"]
    assert error.endswith(f"({code})") if isinstance(error, str) else error["code"] == code
    assert not [sign for sign in SIGNS_OF_SUCCESS if sign in text]


@pytest.mark.parametrize("path", PATHS)
def test_a_cancelled_reply_is_a_499(shared_runaway, path):
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(shared_runaway.http.post, path, json=endless(path, stream=False))
        [entry] = until(lambda: running(shared_runaway))
        shared_runaway.http.delete(f"/v1/requests/{entry['id']}")
    assert asked.result().status_code == 499
    assert_fails_with("request_cancelled", asked.result().text)


@pytest.mark.parametrize("path", PATHS)
def test_a_cancelled_stream_ends_in_an_error(shared_runaway, path):
    with shared_runaway.http.stream("POST", path, json=endless(path, stream=True)) as response:
        [entry] = running(shared_runaway)
        shared_runaway.http.delete(f"/v1/requests/{entry['id']}")
        assert response.status_code == 200
        assert_fails_with("request_cancelled", response.read().decode())


@pytest.mark.parametrize("api", APIS, ids=lambda api: api.__name__)
def test_each_client_package_raises_when_its_stream_is_cancelled(shared_runaway, api):
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(api(shared_runaway).ask, QUESTION, stream=True, limit=30_000)
        [entry] = until(lambda: [entry for entry in running(shared_runaway) if entry["thinking_tokens"]])
        shared_runaway.http.delete(f"/v1/requests/{entry['id']}")
    with pytest.raises(api.error, match="cancelled"):
        asked.result()


def test_a_reply_that_shutdown_cuts_is_unavailable(serve, small_toy, monkeypatch):
    monkeypatch.setattr("mlxserve.daemon.DRAIN_SECONDS", 0)
    server = serve(small_toy("plain", "runaway"), max_concurrency=2 * len(PATHS))
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(PATHS)) as pool:
        streams = [
            stack.enter_context(server.http.stream("POST", path, json=endless(path, stream=True)))
            for path in PATHS
        ]
        wholes = [pool.submit(server.http.post, path, json=endless(path, stream=False)) for path in PATHS]
        until(lambda: len(running(server)) == 2 * len(PATHS))
        server.stop()
        for stream, whole in zip(streams, wholes, strict=True):
            assert (stream.status_code, whole.result().status_code) == (200, 503)
            assert_fails_with("unavailable", stream.read().decode())
            assert_fails_with("unavailable", whole.result().text)


def test_a_hidden_thought_gets_pings_and_a_shown_one_needs_none(shared_runaway, monkeypatch):
    monkeypatch.setattr("mlxserve.api.streaming.KEEP_ALIVE_SECONDS", 0.4)  # far longer than a token takes

    def pings(display):
        thinking = {"type": "adaptive", "display": display}
        body = {"messages": QUESTION, "thinking": thinking, "thinking_seconds": 1, "temperature": 0}
        text = shared_runaway.http.post("/v1/messages", json=body | {"stream": True}).text
        assert "message_stop" in text
        return text.partition("content_block_start")[2].count("event: ping")

    assert pings("omitted") >= 2
    assert pings("summarized") == 0


def test_progress_is_streamed_only_to_a_client_that_asks(shared_runaway):
    def progress(**options):
        response = shared_runaway.post(stream=True, thinking_budget=32, stream_options=options)
        chunks = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
        return [chunk["progress"] for chunk in chunks if "progress" in chunk]

    assert progress() == []
    last = progress(include_progress=True)[-1]
    assert last == {"state": "answering", "thinking_tokens": 32, "thinking_budget": 32, "has_budget": True}
