"""A preset is a model with settings for its requests."""

import json

import pytest

from mlxserve.config.sources import config_file, load_configuration
from mlxserve.errors import MlxserveError
from support.apis import APIS
from support.harness import QUESTION, filler, user

PRESETS = {
    "quick": {"settings": {"thinking_budget": 3}, "system": "Be brief."},
    "long": {"settings": {"thinking_budget": 5000}},
    "curt": {"settings": {"thinking": False}, "stop": ["forty"]},
}


@pytest.fixture
def server(shared, small_toy):
    return shared(small_toy("plain", "runaway"), presets=PRESETS, thinking_budget=6, max_thinking_budget=40)


def test_it_is_listed_on_every_api_and_loads_nothing_more(server, cli):
    listed = [each["id"] for each in server.http.get("/v1/models").json()["data"]]
    assert listed == [each["name"] for each in server.http.get("/api/tags").json()["models"]]
    assert listed == [server.spec.name, *PRESETS]
    server.chat(model="quick")
    assert len(server.daemon.core.pool.models) == 1
    rows = json.loads(cli("list", "--json", "--port", server.url.rpartition(":")[2]).stdout)
    assert set(PRESETS) <= {row["name"] for row in rows}


@pytest.mark.parametrize("api", APIS)
def test_it_gives_any_api_its_budget(server, api):
    assert api(server).ask(QUESTION, stream=False, model="quick:latest").report["tokens"] == 3


def test_it_overrides_the_server_but_not_the_request_nor_the_bound(server):
    asked = [{}, {"model": "quick"}, {"model": "quick", "thinking_budget": 9}, {"model": "long"}]
    assert [server.chat(**fields).reasoning_tokens for fields in asked] == [6, 3, 9, 40]
    assert server.chat(model="curt").content == "The answer is "
    assert server.chat(model="curt", stop=["two"]).content == "The answer is forty "


def test_its_system_applies_only_if_the_request_has_none_and_it_shares_the_cache(server):
    question, system = user(filler(200)), {"role": "system", "content": "Be brief."}
    first = server.chat([system, question])
    second = server.chat([question], model="quick")
    assert second.prompt_tokens == first.prompt_tokens == second.cached + 1
    own = [system | {"content": "Be."}, question]
    assert server.chat(own, model="quick").prompt_tokens == server.chat(own).prompt_tokens


def test_its_budget_is_lowered_for_a_short_title(server):
    reply = server.chat(model="long", max_tokens=20)
    assert reply.content and reply.reasoning_tokens < 20


@pytest.mark.parametrize("line", ["kv_bits = 8", 'draft_model = "x"', "port = 1", "thinking_buget = 1"])
def test_a_key_that_no_request_can_apply_is_named(line):
    config_file().parent.mkdir(parents=True, exist_ok=True)
    config_file().write_text(f"[presets.quick]\n{line}\n")
    with pytest.raises(MlxserveError, match=rf"line 2: .*{line.split()[0]}"):
        load_configuration({})
