"""`mlxserve bench` times every work, and its sweep scores what the model answered."""

import json

import pytest

import toys
from mlxserve.cli.bench.sweep import QUESTIONS, WRAP_UP, sweep


def test_the_sweep(small_toy, cli):
    [chain] = toys.SCRIPTS["thinker"]
    always_391 = [*chain[: chain.index(toys.ANSWER[0])], b"3", b"9", b"1", toys.EOS.encode()]  # 17 * 23
    report = json.loads(cli("bench", "--model", small_toy("plain", [always_391]), "--sweep", "0,4").stdout)
    assert [
        (row["budget"], row["message"], row["right"], row["unfinished"]) for row in report["results"]
    ] == [(budget, message, 1, 0) for budget in (0, 4) for message in ("", WRAP_UP)]


@pytest.mark.parametrize(
    ("wording", "finish_reason", "right", "unfinished"),
    [
        ("{}", "stop", 12, 0),
        ("Not 7, but {:,}.", "stop", 12, 0),
        ("{}.0", "stop", 12, 0),
        ("{}.5", "stop", 0, 0),
        ("{}, or rather 7", "stop", 0, 0),
        ("No idea.", "stop", 0, 0),
        ("{}", "length", 0, 12),
    ],
)
def test_only_the_last_number_of_a_finished_answer_scores(wording, finish_reason, right, unfinished):
    def chat(body):
        asked = body["messages"][0]["content"]
        answer = next((value for text, value in QUESTIONS.items() if f"is {text}?" in asked), 0)
        choice = {"message": {"content": wording.format(answer)}, "finish_reason": finish_reason}
        return {"choices": [choice], "usage": {"completion_tokens": 5}}

    rows = sweep(chat, [8], answer_tokens=16)
    assert [(row["right"], row["unfinished"], row["mean_tokens"]) for row in rows] == [
        (right, unfinished, 5)
    ] * 2


def test_every_work_is_timed_for_every_contender(shared_thinker, small_toy, cli):
    url, model = shared_thinker.url, small_toy("plain", "runaway")
    run = cli("bench", "--model", model, "--url", url, "--rounds", 1, "--tokens", 16)
    rows = json.loads(run.stdout)["results"]
    assert {row["contender"] for row in rows} == {"mlxserve", "bare loop", url}
    assert len({row["work"] for row in rows}) == 6 and all(row["median"] > 0 for row in rows)
    assert "times as fast" in run.stderr
