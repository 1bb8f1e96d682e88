"""A streamed tool call that is interrupted: its client vanishes, it is cancelled, or its pass fails."""

import contextlib
import re

import pytest

from support import toys
from support.harness import CITY, TOLERANCE, TOOLS, WEATHER, trial_size, until, user
from support.injected import break_passes

[_CALLER] = toys.SCRIPTS["caller"]
ENDLESS_CALL = [[*_CALLER[: _CALLER.index(b'"Paris"')], b'"', *toys.ANSWER, toys.ANSWER[1]]]
BODIES = {
    "/v1/chat/completions": {"tools": TOOLS},
    "/v1/responses": {"tools": [{"type": "function", **WEATHER}]},
    "/v1/messages": {
        "tools": [{"name": "get_weather", "input_schema": CITY}],
        "thinking": {"type": "adaptive"},
        "max_tokens": 20_000,
    },
    "/api/chat": {"tools": TOOLS, "options": {"thinking_budget": 2, "temperature": 0}},
}
CALLED_WHOLE = re.compile(
    r'"(finish_reason|stop_reason|done_reason)": ?"(tool_calls|tool_use|stop|end_turn)"|response\.completed'
)
every_api = pytest.mark.parametrize("path", BODIES)


@pytest.fixture
def folder(small_toy):
    return small_toy("plain", ENDLESS_CALL)


@pytest.fixture
def server(shared, folder):
    return shared(folder, max_concurrency=1)


@contextlib.contextmanager
def in_mid_call(server, path, chat, read_until="forty", **fields):
    """Gives the reply's id, and the lines that are still to come."""
    body = {"messages": chat, "input": chat, "stream": True, "temperature": 0, "thinking_budget": 2}
    with server.http.stream("POST", path, json=body | BODIES[path] | fields) as response:
        assert response.status_code == 200, response.read()
        lines = response.iter_lines()
        if path == "/api/chat":  # which sends nothing of a call until it is whole
            until(
                lambda: any(each.output.num_tokens > 20 for each in list(server.scheduler.running.values()))
            )
        else:
            assert any(read_until in line for line in lines)
        [entry] = server.http.get("/v1/requests").json()["data"]
        yield entry["id"], lines


def assert_same_as_cold(server, cold, chat):
    """The same prompt again, which finds in the cache whatever the interrupted reply left there."""
    until(lambda: server.is_idle)
    fields = {"tools": TOOLS, "thinking_budget": 2, "max_tokens": 20, "top_logprobs": 3}
    reply, expected = (each.chat(chat, **fields) for each in (server, cold))
    assert reply.finish_reason == "length" and reply.message["tool_calls"]
    assert reply.top_logprobs == pytest.approx(expected.top_logprobs, abs=TOLERANCE)


@pytest.fixture
def cold(shared, folder):
    return shared(folder, cache_size=0, speculate="off")


@every_api
def test_a_client_that_vanishes_in_mid_call_frees_its_place(server, cold, path):
    for number in range(trial_size(1, 10)):
        chat = [user(f"{number} vanishes from {path}")]
        with in_mid_call(server, path, chat) as (reply_id, _):
            pass
        assert_same_as_cold(server, cold, chat)
        continued = server.http.post(
            "/v1/responses", json={"previous_response_id": reply_id, "input": "And?"}
        )
        assert continued.json()["error"]["code"] == "previous_response_not_found"


@every_api
@pytest.mark.parametrize("cause", ["cancelled", "failed"])
def test_a_call_that_is_interrupted_is_never_called_whole(server, cold, monkeypatch, path, cause):
    chat = [user(f"{cause} on {path}")]
    with in_mid_call(server, path, chat) as (reply_id, lines), monkeypatch.context() as patch:
        if cause == "failed":
            break_passes(patch, lambda _: True)
        else:
            server.http.delete(f"/v1/requests/{reply_id}")
        rest = "\n".join(lines)
    assert ("[METAL]" if cause == "failed" else "cancelled") in rest and not CALLED_WHOLE.search(rest), rest
    assert_same_as_cold(server, cold, chat)


def test_clients_that_vanish_from_a_required_call_leave_grammars_working(server, cold):
    for number in range(trial_size(1, 10)):
        chat = [user(f"{number} must call")]
        with in_mid_call(server, "/v1/chat/completions", chat, "get_weather", tool_choice="required"):
            pass
        assert_same_as_cold(server, cold, chat)
    reply = server.chat(thinking_budget=0, response_format={"type": "json_schema", "schema": {"const": 7}})
    assert reply.content == "7"
