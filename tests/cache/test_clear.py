"""`mlxserve cache clear` beside a running server."""

from mlxserve.cache.folder import cached_files
from support.harness import QUESTION, filler, prewarmed, until, user

LONG = [user(filler(700))]


def port_of(server):
    return server.url.rpartition(":")[2]


def test_the_running_server_forgets_its_memory_its_turns_and_its_pending_writes(serve, toy, cli):
    server = serve(toy("hybrid", "thinker", "drops"))
    root = server.daemon.engine.settings.cache_root
    server.chat(LONG, thinking_budget=4)
    until(lambda: prewarmed(server) and any(file.name.startswith("turn") for file in cached_files(root)))
    response = server.http.post(
        "/v1/responses", json={"input": filler(800, "b"), "thinking_budget": 4}
    ).json()

    assert "has forgotten its conversations." in cli("cache", "clear", "--port", port_of(server)).output
    until(lambda: server.is_idle)
    assert server.http.get("/v1/status").json()["cache_bytes"] == 0
    assert not any(frontend.turn_store._turns for frontend in server.daemon.registry.frontends.values())
    chained = server.http.post(
        "/v1/responses", json={"input": "And?", "previous_response_id": response["id"]}
    )
    assert chained.json()["error"]["code"] == "previous_response_not_found"
    assert server.chat(QUESTION, thinking_budget=0).cached == 0
    server.stop()
    assert not list(cached_files(root))


def test_a_server_that_the_command_cannot_reach_writes_nothing_back_but_stores_what_is_new(serve, toy, cli):
    server = serve(toy(), prewarm=False)
    root = server.daemon.engine.settings.cache_root
    server.chat(LONG, thinking_budget=4)
    until(lambda: server.is_idle)
    cli("cache", "clear", "--port", 0)
    server.http.post("/api/generate", json={"keep_alive": 0})
    until(lambda: not server.http.get("/v1/status").json()["loaded"])
    assert not list(cached_files(root))
    assert server.chat(LONG, thinking_budget=4).cached == 0
    server.stop()
    assert {file.name.partition("-")[0] for file in cached_files(root)} == {"span", "turn"}


def test_clearing_another_folder_leaves_the_server_alone(serve, toy, cli, tmp_path):
    server = serve(toy())
    server.chat(thinking_budget=0)
    cli("cache", "clear", "--port", port_of(server), "--cache-dir", tmp_path / "other")
    assert server.chat(thinking_budget=0).cached > 0
