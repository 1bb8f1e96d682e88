"""Names, listings and unloading over HTTP, and what the log says of requests."""

import shutil
from datetime import UTC, datetime, timedelta

import ollama
import pytest

from support.harness import ANSWER, QUESTION, TOOLS, filler, until, user


@pytest.fixture(scope="module")
def models_dir(small_toy, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("team/Second", "a/twin", "b/twin"):
        shutil.copytree(small_toy("plain", "caller"), root / name)
    return root


@pytest.fixture
def server(shared, small_toy, models_dir, caplog):
    caplog.set_level("INFO", "mlxserve")
    server = shared(small_toy(), models_dir=[models_dir], context_size=900, thinking_budget=0)
    server.http.headers["User-Agent"] = "SomeApp/1.0 (Macintosh)"
    return server


def loaded(server):
    return [model["name"] for model in server.http.get("/api/ps").json()["models"]]


def test_a_name_finds_its_model_and_only_a_stand_in_the_default(server, small_toy):
    for typed in ("second", "TEAM/second", "Second:latest"):
        assert server.http.get(f"/v1/models/{typed}").json()["id"] == "team/Second"
    for typed in ("gpt-4o", "default", small_toy().name.upper()):
        assert server.http.get(f"/v1/models/{typed}").json()["id"] == small_toy().name
    assert server.post(model="twin").json()["error"]["code"] == "ambiguous_model"


@pytest.mark.parametrize(
    "path",
    ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/api/chat", "/api/show"],
)
def test_an_unknown_name_gets_the_models_and_how_to_add_an_alias(server, path):
    body = {"model": "qwen3:8b", "messages": QUESTION, "prompt": "Hi", "max_tokens": 9}
    response = server.http.post(path, json={"model": "qwen3:8b", "input": "Hi"} if "resp" in path else body)
    assert response.status_code == 404 and "team/Second" in response.text and "aliases = [" in response.text


def test_each_model_has_its_own_keep_alive(server, small_toy):
    def expiries():
        return {each["name"]: each["expires_at"] for each in server.http.get("/api/ps").json()["models"]}

    for name, duration in (("default", -1), ("a/twin", "1h"), ("second", "200ms")):
        server.http.post("/api/generate", json={"model": name, "keep_alive": duration}).raise_for_status()
    until(lambda: "team/Second" not in expiries())
    left = {name: datetime.fromisoformat(at) - datetime.now(UTC) for name, at in expiries().items()}
    assert timedelta(minutes=58) < left["a/twin"] <= timedelta(hours=1) and left[small_toy().name].days > 999


def test_every_listing_has_the_context_that_is_enforced(server):
    server.chat()
    tags, running = (server.http.get(f"/api/{route}").json()["models"] for route in ("tags", "ps"))
    shown = server.http.post("/api/show", json={"model": "second"}).json()
    lengths = [entry["context_length"] for entry in [*server.http.get("/v1/models").json()["data"], *running]]
    lengths += [entry["details"]["context_length"] for entry in tags]
    assert set(lengths) == {900} and shown["parameters"] == "num_ctx 900"
    assert tags[-1]["capabilities"] == shown["capabilities"] == ["completion", "tools", "thinking"]
    assert "maximum context length is 900 tokens" in server.post([user(filler(1000))]).text


@pytest.mark.parametrize(("route", "keep_alive"), [("generate", 0), ("chat", "0s"), ("generate", "0.00s")])
def test_keep_alive_0_unloads_and_never_loads(server, route, keep_alive, caplog):
    server.chat(model="second")
    for _ in range(2):
        caplog.clear()
        reply = server.http.post(f"/api/{route}", json={"model": "second", "keep_alive": keep_alive}).json()
        assert (reply["model"], reply["done_reason"]) == ("team/Second", "unload")
        until(lambda: "team/Second" not in loaded(server) and server.is_idle)
        assert "Loading" not in caplog.text


def test_keep_alive_0_with_a_question_answers_first(server, small_toy):
    client = ollama.Client(server.url, trust_env=False)
    assert (
        client.chat("default", QUESTION, keep_alive="5m", options={"temperature": 0}).message.content
        == ANSWER
    )
    until(lambda: server.is_idle)
    assert small_toy().name in loaded(server)
    assert (
        client.chat("default", QUESTION, keep_alive=0, options={"temperature": 0}).message.content == ANSWER
    )
    until(lambda: small_toy().name not in loaded(server))


def test_pull_and_delete_name_the_command(server):
    client = ollama.Client(server.url, trust_env=False)
    assert client.pull("second").status == "success"
    assert [each.status for each in client.pull("second", stream=True)] == ["success"]
    for ask, name, command in [
        (client.pull, "team/new", "mlxserve pull team/new"),
        (client.pull, "llama3", "mlxserve pull llama3"),
        (client.delete, "a; b:latest", "mlxserve rm 'a; b'"),
    ]:
        with pytest.raises(ollama.ResponseError, match=command):
            ask(name)


def test_ollamas_roles_have_any_case_and_its_calls_an_index(server):
    body = {
        "model": "second",
        "messages": [{"role": "User", "content": "Hi"}],
        "tools": TOOLS,
        "stream": False,
    }
    reply = server.http.post("/api/chat", json=body | {"options": {"temperature": 0}}).json()
    assert [call["function"]["index"] for call in reply["message"]["tool_calls"]] == [0]


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages", "/v1/responses", "/api/chat"])
def test_an_adapter_is_refused_by_name(server, route):
    response = server.http.post(route, json={"messages": QUESTION, "input": "Hi", "adapters": "mine"})
    assert response.status_code == 400 and "adapters is not supported" in response.text


def test_refusals_are_logged_once_and_every_line_names_the_client(server, caplog):
    server.chat()
    caplog.clear()
    server.chat()
    server.post(thinking_budget=64, max_tokens=8)
    server.post(temperature=-1)
    server.post(model="a/b\nERROR forged")
    server.http.get("/v1/models", headers={"Origin": "https://elsewhere.example"})
    codes = ["finish stop", "invalid_thinking_budget", "invalid_request", "model_not_found", "403 forbidden"]
    for line, code in zip(caplog.messages, codes, strict=True):
        assert code in line and "from SomeApp/1.0" in line and "\n" not in line


def test_a_hosted_tool_is_logged_once(server, caplog):
    for padding in (0, 0, 20_000):  # a long body is read on another thread
        server.chat(tools=[{"type": "code_interpreter"}], user=" " * padding)
    [line] = [line for line in caplog.messages if "hosted" in line]
    assert "'code_interpreter'" in line and "SomeApp/1.0" in line


def test_a_modelfile_is_pointed_to_presets(server):
    response = server.http.post("/api/create", json={"model": "mine", "from": "default"})
    assert response.status_code == 400 and "[presets.NAME]" in response.json()["error"]
