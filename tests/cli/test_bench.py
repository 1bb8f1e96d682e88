"""`mlxserve bench` times every work, and its sweep scores what the model answered."""

import contextlib
import json

import pytest

import toys
from harness import Server
from mlxserve.cli.bench.sweep import QUESTIONS, WRAP_UP, sweep
from mlxserve.cli.client import Client
from mlxserve.cli.options import given_flags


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


def test_a_drafter_is_timed_against_none_by_one_server_after_another(small_toy, cli, monkeypatch):
    events = []

    @contextlib.contextmanager
    def server_in_this_process(api_key, **settings):
        events.append("start")
        with Server(**given_flags() | settings) as server:
            yield Client(server.url, api_key)
        events.append("end")

    monkeypatch.setattr("mlxserve.cli.bench.command.temporary_server", server_in_this_process)
    model = small_toy("plain", "runaway")
    briefly = ("--work", "decode", "--work", "budget", "--rounds", 1, "--tokens", 32)
    run = cli("bench", "--model", model, "--draft-model", model, *briefly)
    report = json.loads(run.stdout)
    drafted, _, budget, plain = report["results"]
    assert events == ["start", "end"] * 2 and report["drafter"] == f"the draft model in {model.name}"
    assert (plain["work"], plain["contender"], plain["draft_n"]) == ("decode", "no drafter", 0)
    assert drafted["predicted_n"] == plain["predicted_n"] == 32 and "tokens_per_pass" not in budget
    assert drafted["tokens_per_pass"] == round(32 / drafted["forward_passes"], 2) > 2
    assert drafted["draft_n_accepted"] > 16 and plain["tokens_per_pass"] <= 1
    assert plain["mlxserve_times_faster"] == pytest.approx(drafted["median"] / plain["median"], abs=0.02)
    assert f"{drafted['tokens_per_pass']:.2f} tokens a pass" in run.stderr and "no drafter" in run.stderr
