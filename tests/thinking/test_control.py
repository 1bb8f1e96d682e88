"""Ending a thought by the clock, on request, or because it goes in circles."""

import os
import pty
import random
import select
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from apis import APIS
from harness import ANSWER, COMMAND, QUESTION, deltas, run_cli, until
from mlxserve.thinking.loops import LoopDetector


def running(server):
    return server.http.get("/v1/requests").json()["data"]


@pytest.mark.parametrize("api", APIS, ids=lambda api: api.__name__)
def test_a_time_limit_and_answer_now_on_every_api(runaway, api):
    timed = api(runaway).ask(QUESTION, stream=False, limit=20_000, thinking_seconds=0.1)
    assert (timed.content, timed.report["ended_by"]) == (ANSWER, "time")
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(api(runaway).ask, QUESTION, stream=True, limit=20_000)
        [entry] = until(lambda: [entry for entry in running(runaway) if entry["state"] == "thinking"])
        assert "six times" not in str(entry) and entry["client"]
        assert runaway.http.post(f"/v1/requests/{entry['id']}/answer-now").status_code == 200
        assert (asked.result().content, asked.result().report["ended_by"]) == (ANSWER, "client")


def test_the_first_limit_to_run_out_wins(serve, toy):
    server = serve(toy("plain", "runaway"), thinking_seconds=0.1)
    assert server.chat().ended_by == "time"
    assert server.chat(thinking_budget=5, thinking_seconds=600).ended_by == "budget"
    body = {"prompt": "<think>\n", "temperature": 0}
    assert server.http.post("/v1/completions", json=body).json()["thinking"]["ended_by"] == "time"
    assert server.post(thinking_seconds=-1).json()["error"]["param"] == "thinking_seconds"


def test_cancelling_and_unknown_ids(runaway):
    stream, reply_id = runaway.start_thinking()
    assert runaway.http.delete(f"/v1/requests/{reply_id}").status_code == 200
    assert not deltas(list(stream), "content") and not running(runaway)
    assert runaway.http.delete(f"/v1/requests/{reply_id}").status_code == 404
    assert runaway.http.post("/v1/requests/unknown/answer-now").status_code == 404


def test_the_answer_now_command(runaway):
    port = httpx.URL(runaway.url).port
    stream, reply_id = runaway.start_thinking()
    assert reply_id in run_cli("answer-now", "--port", port).stdout
    assert "".join(deltas(list(stream), "content")) == ANSWER
    assert run_cli("answer-now", "--port", port).stdout == "Nothing is thinking.\n"


def test_a_loop_is_ended_and_ordinary_thinking_is_not(serve, toy):
    reply = serve(toy("plain", "runaway"), stop_thinking_loops=True).chat()
    assert (reply.content, reply.ended_by) == (ANSWER, "loop") and reply.reasoning_tokens < 450
    assert serve(toy(), stop_thinking_loops=True).chat().ended_by == "model"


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


def test_chat_in_a_terminal(runaway):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "chat", "--port", str(httpx.URL(runaway.url).port)]
    process, screen = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs), bytearray()

    def type_and_expect(keys, text):
        screen.clear()
        os.write(ours, keys)
        while text.encode() not in screen:
            assert select.select([ours], [], [], 60)[0], screen
            screen.extend(os.read(ours, 4096))

    try:
        type_and_expect(b"", "\n> ")
        type_and_expect(b"Hello\n", "\x1b[2m bala")
        type_and_expect(b"\n", "\n> ")
        assert b"exactly" in screen and b"ended by client" in screen
        type_and_expect(b"/budget 3\n", "thinking_budget is 3")
        type_and_expect(b"Again\n", "tok/s\x1b[0m\r\n\r\n> ")
        assert b"3 thinking, ended by budget" in screen and b" 0% cached" not in screen
        os.write(ours, b"/quit\n")
        # On macOS, a terminal's output must be read before its program can leave.
        until(
            lambda: (
                (select.select([ours], [], [], 0)[0] and os.read(ours, 4096), process.poll())[1] is not None
            )
        )
        assert process.returncode == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)


def test_the_sweep(toy):
    run = run_cli("bench", "--model", toy(), "--sweep", "0,4")
    assert run.stdout.count('"right": 0') == run.stdout.count('"unfinished": 0') == 4
