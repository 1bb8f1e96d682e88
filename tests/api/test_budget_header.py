"""`X-Thinking-Budget`, on every route and beside every other source of a budget."""

import pytest

from support.harness import QUESTION

HEADER = "X-Thinking-Budget"
CHAT = "/v1/chat/completions"
BODY = {
    "messages": QUESTION,
    "input": "Hi",
    "thinking": {"type": "adaptive"},
    "temperature": 0,
    "stream": False,
}


@pytest.fixture
def post(shared, small_toy):
    server = shared(small_toy(), thinking_budget=3, max_thinking_budget=12)
    return lambda value, path=CHAT, **fields: server.http.post(
        path, json=BODY | fields, headers={HEADER: value}
    )


@pytest.mark.parametrize(
    "path", [CHAT, "/v1/completions", "/v1/messages", "/v1/responses", "/api/chat", "/api/generate"]
)
def test_every_route_reads_it_and_names_it_when_it_is_bad(post, path):
    prompt = None if path == "/v1/responses" else "<think>\n"
    reply = post("4", path, prompt=prompt).json()
    assert reply.get("thinking_report", reply["thinking"]) == {"budget": 4, "tokens": 4, "ended_by": "budget"}
    refused = post("many", path, prompt=prompt, stream=True)
    assert refused.status_code == 400
    assert HEADER in refused.text and "invalid_thinking_budget" in refused.text


@pytest.mark.parametrize("value", ["", "-1", "1.5", "1_0", "4, 5", str(2**31), "9" * 5000, b"\xb2"], ids=len)
def test_only_one_count_is_accepted(post, value):
    assert post(value).json()["error"]["param"] == HEADER


@pytest.mark.parametrize(
    ("value", "fields", "budget"),
    [
        ("0", {}, 0),
        ("5", {"thinking_budget": 7}, 7),
        ("5", {"reasoning_effort": "low"}, 5),
        ("5", {"thinking": {"type": "enabled", "budget_tokens": 4}}, 4),
        ("5", {"thinking": {"type": "enabled", "budget_tokens": 9}}, 5),
        ("99", {}, 12),
        ("12", {"max_tokens": 14}, 2),
        ("5", {"path": "/v1/messages", "thinking": None}, None),
    ],
    ids=["zero", "body", "effort", "low ceiling", "high ceiling", "server's most", "lowered", "no switch"],
)
def test_how_it_stands_to_other_budgets(post, value, fields, budget):
    assert post(value, **fields).json()["thinking"]["budget"] == budget


def test_a_browser_may_send_it(shared, small_toy):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": HEADER}
    server = shared(small_toy(), thinking_budget=3, max_thinking_budget=12)
    response = server.http.options(CHAT, headers={"Origin": "http://localhost:5173", **asked})
    assert (response.status_code, response.headers["access-control-allow-headers"]) == (200, HEADER)
