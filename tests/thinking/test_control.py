"""Ending a thought by the clock, on request, or because it goes in circles."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlxserve.thinking.loops import LoopDetector
from support.apis import APIS
from support.harness import ANSWER, QUESTION, deltas, until


def running(server):
    return server.http.get("/v1/requests").json()["data"]


@pytest.mark.parametrize("api", APIS, ids=lambda api: api.__name__)
def test_a_time_limit_and_answer_now_on_every_api(shared_runaway, api):
    timed = api(shared_runaway).ask(QUESTION, stream=False, limit=20_000, thinking_seconds=0.1)
    assert (timed.content, timed.report["ended_by"]) == (ANSWER, "time")
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(api(shared_runaway).ask, QUESTION, stream=True, limit=20_000)
        [entry] = until(lambda: [entry for entry in running(shared_runaway) if entry["state"] == "thinking"])
        assert "six times" not in str(entry) and entry["client"]
        assert shared_runaway.http.post(f"/v1/requests/{entry['id']}/answer-now").status_code == 200
        assert (asked.result().content, asked.result().report["ended_by"]) == (ANSWER, "client")


def test_the_first_limit_to_run_out_wins(serve, small_toy):
    server = serve(small_toy("plain", "runaway"), thinking_seconds=0.1)
    assert server.chat().ended_by == "time"
    assert server.chat(thinking_budget=5, thinking_seconds=600).ended_by == "budget"
    body = {"prompt": "<think>\n", "temperature": 0}
    assert server.http.post("/v1/completions", json=body).json()["thinking"]["ended_by"] == "time"
    assert server.post(thinking_seconds=-1).json()["error"]["param"] == "thinking_seconds"


def test_cancelling_and_unknown_ids(shared_runaway):
    stream, reply_id = shared_runaway.start_thinking()
    assert shared_runaway.http.delete(f"/v1/requests/{reply_id}").status_code == 200
    assert not deltas(list(stream), "content") and not running(shared_runaway)
    assert shared_runaway.http.delete(f"/v1/requests/{reply_id}").status_code == 404
    assert shared_runaway.http.post("/v1/requests/unknown/answer-now").status_code == 404


def test_a_loop_is_ended_and_ordinary_thinking_is_not(serve, small_toy):
    reply = serve(small_toy("plain", "runaway"), stop_thinking_loops=True).chat()
    assert (reply.content, reply.ended_by) == (ANSWER, "loop") and reply.reasoning_tokens < 450
    assert serve(small_toy(), stop_thinking_loops=True).chat().ended_by == "model"


SPAN = random.Random(0).choices(range(50), k=40)


@pytest.mark.parametrize(
    ("tokens", "loops"),
    [
        (SPAN * 5, True),
        ((SPAN + [1, 2] * 30) * 6, True),
        ([1, 2, 3] * 400, True),
        (SPAN * 3, False),
        (([1, 2] * 20 + [3]) * 20, False),
        ([1, 2, 3] * 200, False),
        ([token for row in range(200) for token in [100 + row, *SPAN]], False),
    ],
    ids=[
        "a long span",
        "with a short one inside",
        "endless",
        "three times",
        "an empty grid",
        "a short repeat",
        "a table",
    ],
)
def test_what_counts_as_a_loop(tokens, loops):
    assert any(map(LoopDetector().is_looping, tokens)) == loops
