"""`mlxserve bench` times every work."""

import contextlib
import json

import pytest

from mlxserve.cli.client import Client
from mlxserve.cli.options import given_flags
from support.harness import Server


def test_every_work_is_timed_for_every_contender(shared_runaway, small_toy, cli):
    url, model = shared_runaway.url, small_toy("plain", "runaway")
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
