"""`mlxserve list`, `load`, `unload`, `status` and `doctor`, with a server that has several models."""

import json
import re
import shutil

import httpx
import pytest

from mlxserve.config.sources import config_file
from mlxserve.errors import MlxserveError
from mlxserve.models.hub_cache import repository_folder, snapshot_folder
from support.harness import ANSWER, deltas, until


@pytest.fixture
def server(serve, small_toy, tmp_path, monkeypatch):
    shutil.copytree(small_toy("plain", "runaway"), tmp_path / "models" / "team" / "Second")
    server = serve(small_toy(), models_dir=[tmp_path / "models"], context_size=9000, thinking_budget=7)
    monkeypatch.setenv("MLXSERVE_PORT", str(httpx.URL(server.url).port))
    return server


def loaded(server):
    return [model["name"] for model in server.http.get("/api/ps").json()["models"]]


def test_list_has_the_running_servers_models(server, small_toy, cli):
    default, second = json.loads(cli("list", "--json").stdout)
    assert (default["name"], default["default"], default["loaded"]) == (small_toy().name, True, True)
    assert (second["name"], second["context_length"], second["loaded"]) == ("team/Second", 9000, False)
    assert second["size"] == (small_toy("plain", "runaway") / "model.safetensors").stat().st_size
    assert " ".join(cli("list").stdout.splitlines()[0].split()).endswith(
        "9,000 tools, thinking loaded, default"
    )


def test_list_goes_on_without_the_servers_key(serve, small_toy, cli):
    port = httpx.URL(serve(small_toy(), api_key="sesame").url).port
    result = cli("list", "--port", port, "--model", small_toy())
    assert result.stdout.startswith(small_toy().name) and "API key" in result.stderr


def test_load_and_unload(server, small_toy, cli):
    assert cli("load", "second").stdout == "team/Second is loaded.\n"
    assert loaded(server) == [small_toy().name, "team/Second"]
    assert cli("unload", "TEAM/second").stdout == "team/Second is unloaded.\n"
    assert cli("unload", "second").stdout == "team/Second is not loaded.\n"
    for command in ("load", "unload"):
        with pytest.raises(MlxserveError, match="no model secnod"):
            cli(command, "secnod")
    assert loaded(server) == [small_toy().name]
    cli("unload")
    assert (loaded(server), cli("unload").stdout) == ([], "No model is loaded.\n")


def test_a_model_in_use_unloads_after_its_reply_and_holds_up_no_other(server, small_toy, cli):
    stream, reply_id = server.start_thinking(model="second", thinking_budget=4000)
    assert "in use" in cli("unload", "second").stdout
    cli("unload", small_toy().name)
    assert loaded(server) == ["team/Second"]
    server.http.post(f"/v1/requests/{reply_id}/answer-now")
    assert "".join(deltas(list(stream), "content")) == ANSWER
    until(lambda: not loaded(server))


@pytest.mark.parametrize("name", ["team/default", "team/other"])
def test_a_model_that_was_updated_is_used_at_its_next_load(serve, small_toy, cli, name):
    for each in ("team/default", "team/other"):
        shutil.copytree(small_toy(), snapshot_folder(each, "a" * 40))
    server = serve("team/default")
    port = httpx.URL(server.url).port
    cli("load", name, "--port", port)
    shutil.copytree(small_toy(max_position_embeddings=1000), snapshot_folder(name, "b" * 40))
    (repository_folder(name) / "refs").mkdir()
    (repository_folder(name) / "refs" / "main").write_text("b" * 40)
    cli("unload", name, "--port", port)
    cli("load", name, "--port", port)
    assert server.http.get("/api/ps").json()["models"][-1]["context_length"] == 1000
    cli("unload", name, "--port", port)
    shutil.rmtree(repository_folder(name))
    assert "mlxserve pull" in server.post(model=name).json()["error"]["message"]


def test_status_shows_the_budget_in_force(server, serve, small_toy, cli):
    assert "Thinking  a budget of 7\n" in cli("status").stdout
    state = json.loads(cli("status", "--json").stdout)
    assert (state["url"], state["thinking_budget"]) == (server.url, 7)
    own = {small_toy().name: {"thinking_budget": 50, "pace_thinking": True}}
    other = serve(small_toy(), thinking_budget=7, max_thinking_budget=20, per_model=own)
    shown = cli("status", "--port", httpx.URL(other.url).port).stdout
    assert "a budget of 20, which no request can raise, paced" in shown


def test_doctor_tests_the_model_that_it_is_given(server, toy, cli):
    assert "team/Second thought for 8 tokens" in cli("doctor", "--model", "second").stdout
    assert f"{toy().name} thought for 8 tokens" in cli("doctor", "--model", toy()).stdout


def test_status_says_why_a_reply_is_slow_and_that_the_config_has_changed(cli, serve, small_toy, caplog):
    server = serve(small_toy("plain", "runaway"))
    words = ("status", "--port", server.http.base_url.port)
    stream, _ = server.start_thinking(thinking_budget=20_000)
    shown = cli(*words).stdout
    assert re.search(r"chatcmpl-\w+ from .+: thinking, [\d.]+ s old, prompt \d+, thought \d+ of 20000", shown)
    assert "has changed" not in shown
    stream.close()
    config_file().parent.mkdir(parents=True, exist_ok=True)
    config_file().write_text("thinking_budget = 9")
    assert "The file has changed since the server started" in cli(*words).stdout
    until(lambda: re.search(r"waited [\d.]+ s, prompt .* total [\d.]+ s", caplog.text))
