"""`mlxserve launch`, with a shell script in each agent's place."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tomllib
from pathlib import Path

import httpx
import psutil
import pytest

from mlxserve.cli.launch.agents import AGENTS
from mlxserve.cli.launch.foreground import run_in_foreground
from mlxserve.errors import MlxserveError
from support.harness import ANSWER, COMMAND, Client, Server, filler, free_port, user

KEY = "se\"cr'et"
ODD_NAME = 'team/it\'s "$model" `a` \\ 100% {env:HOME} #é?'
CONTEXTS = {ODD_NAME: 40_960, "team/tiny": 16_383, "team/least": 16_384, "team/large": 1_048_576}
RECORD = 'printf "%s\\0" "$@" > "$0.words"; env -0 > "$0.variables"'


@pytest.fixture(scope="module")
def models(small_toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, context in CONTEXTS.items():
        config = Path(shutil.copytree(small_toy(), folder / name)) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": context}))
    return folder


@pytest.fixture(scope="module")
def server(small_toy, models):
    settings = {"models_dir": [models], "api_key": KEY, "thinking_budget": 9000, "disk_cache_size": 0}
    with Server(small_toy(), **settings) as running:
        yield running


@pytest.fixture(autouse=True)
def agents(tmp_path, monkeypatch):
    """Install a script under each agent's name."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.defpath}")
    monkeypatch.setenv("MLXSERVE_API_KEY", KEY)
    monkeypatch.setenv("MLXSERVE_PORT", str(free_port()))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    def install(script):
        for program in AGENTS:
            (folder / program).write_text(f"#!/bin/sh\n{script}\n")
            (folder / program).chmod(0o755)

    install(RECORD)
    return install


@pytest.fixture
def launch(server, cli):
    return lambda *words: cli("--port", httpx.URL(server.url).port, "launch", *words)


@pytest.fixture
def given(launch):
    """The words and variables that an agent is started with."""

    def run(program, *words):
        launch(program, *words)
        return recorded(program)

    return run


def recorded(program):
    words, variables = (
        Path(f"{shutil.which(program)}.{kind}").read_text().split("\0")[:-1]
        for kind in ("words", "variables")
    )
    return [word for word in words if word], dict(line.split("=", 1) for line in variables)


def codex_config(words):
    """As Codex reads it: a value is TOML, or else plain text."""
    config = dict(word.split("=", 2)[1:] for word in words if word.startswith("--config="))
    for name, text in config.items():
        with contextlib.suppress(tomllib.TOMLDecodeError):
            config[name] = tomllib.loads(f"value = {text}")["value"]
    return config


def opencode_config(variables):
    return json.loads(variables["OPENCODE_CONFIG_CONTENT"])


def test_claude_code(given, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the user's own")
    words, variables = given("claude", "--model", ODD_NAME, "--thinking-budget", 0, "--", "--print", "a b")
    assert words == ["--permission-mode=default", "--tools=Bash,Read,Edit,Write", "--print", "a b"]
    expected = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "ANTHROPIC_API_KEY": "",
        "ANTHROPIC_MODEL": ODD_NAME,
        "ANTHROPIC_CUSTOM_HEADERS": "X-Thinking-Budget: 0",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "40960",
    }
    assert expected.items() <= variables.items()


def test_codex(given, server):
    words, variables = given("codex", "--model", ODD_NAME, "--thinking-budget", 7, "--", "exec", "Hi")
    config, provider = codex_config(words), "model_providers.mlxserve"
    assert f"--model={ODD_NAME}" in words and words[-2:] == ["exec", "Hi"]
    assert config[f"{provider}.base_url"] == f"{server.url}/v1" and config["model_context_window"] == 40_960
    assert config[f"{provider}.http_headers.X-Thinking-Budget"] == "7"
    assert variables[config[f"{provider}.env_key"]] == KEY and KEY not in "".join(words)


def test_the_users_config_flags_go_beside_ours_since_codex_would_drop_one_of_the_two(launch, agents):
    printed = launch("codex", "--print", "--", "exec", "-c", "a=1", "--config=b=2", "Go", "--", "-c").stdout
    assert printed.endswith(" -c a=1 --config=b=2 exec Go -- -c\n")


def test_printing_leaves_out_the_users_own_table(launch, monkeypatch):
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", '{"provider": {"other": {"apiKey": "sesame"}}}')
    printed = launch("opencode", "--print")
    assert "sesame" not in printed.output and "left out" in printed.stderr


def test_opencode(given, server, monkeypatch):
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", '{"permission": {"bash": "ask"}, "model": "other/one"}')
    _, variables = given("opencode", "--model", ODD_NAME, "--thinking-budget", 7)
    config = opencode_config(variables)
    provider = config["provider"]["mlxserve"]
    assert (config["model"], config["permission"]) == ("mlxserve/local", {"bash": "ask"})
    assert provider["options"] == {"baseURL": f"{server.url}/v1", "headers": {"X-Thinking-Budget": "7"}}
    model = provider["models"]["local"]
    assert (model["id"], model["limit"]) == (ODD_NAME, {"context": 40_960, "output": 5120})
    assert variables[provider["env"][0]] == KEY and "{env:" not in variables["OPENCODE_CONFIG_CONTENT"]


def test_with_no_flags_the_server_chooses_and_its_budget_is_made_to_fit(given, server, small_toy):
    _, variables = given("claude")
    assert variables["ANTHROPIC_MODEL"] == small_toy().name and "ANTHROPIC_CUSTOM_HEADERS" not in variables
    assert "X-Thinking-Budget" not in "".join(given("codex")[0])
    provider = opencode_config(given("opencode")[1])["provider"]["mlxserve"]
    limit = provider["models"]["local"]["limit"]["output"]
    server.http.headers["Authorization"] = f"Bearer {KEY}"
    assert server.post(max_tokens=limit).status_code == 400
    server.http.headers.update(provider["options"]["headers"])
    assert server.chat(max_tokens=limit).content == ANSWER


@pytest.mark.parametrize(
    ("model", "output", "is_small"), [("team/least", "4096", True), ("team/large", "32000", False)]
)
def test_limits_follow_the_context(given, model, output, is_small):
    words, variables = given("claude", "--model", model)
    assert variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] == output
    assert ("--tools" in "".join(words)) == ("DISABLE_AUTO_COMPACT" in variables) == is_small


def test_the_default_model_by_its_folder(given, small_toy):
    assert given("claude", "--model", small_toy())[1]["ANTHROPIC_MODEL"] == small_toy().name


def test_the_users_proxy_is_passed_by(given, monkeypatch):
    assert "NO_PROXY" not in given("codex")[1]
    monkeypatch.setenv("HTTP_PROXY", "http://proxy.invalid")
    monkeypatch.setenv("NO_PROXY", "intranet")
    variables = given("codex")[1]
    assert variables["NO_PROXY"] == variables["no_proxy"] == "intranet,127.0.0.1"


@pytest.mark.parametrize("program", AGENTS)
def test_the_printed_command_does_the_same_and_hides_the_key(launch, given, program):
    asked = (program, "--model", ODD_NAME, "--thinking-budget", 7, "--", "it's $HOME")
    printed = launch("--print", *asked).stdout
    assert "cr'et" not in printed and not Path(f"{shutil.which(program)}.words").exists()
    subprocess.run(["sh", "-c", printed], env=os.environ, check=True)
    from_print, from_launch = recorded(program), given(*asked)
    for _, variables in (from_print, from_launch):
        for name in ("_", "SHLVL", "OLDPWD"):  # the shell's own
            variables.pop(name, None)
    assert from_print == from_launch


def test_printing_needs_no_server_and_no_agent(cli, small_toy, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("MLXSERVE_API_KEY")
    run = cli("launch", "claude", "--print", "--model", small_toy(), "--api-key", "hidden")
    assert "CONTEXT_TOKENS=32768" in run.stdout and "hidden" not in run.output
    assert "Start one with: mlxserve --model" in run.stderr and "Set MLXSERVE_API_KEY" in run.stderr


@pytest.mark.parametrize(
    ("words", "variables", "cause"),
    [
        (["codex"], {"PATH": ""}, "npm install -g @openai/codex"),
        (["claude", "--model", "team/tiny"], {}, "context of 16,383 tokens.* need 16,384"),
        (["claude", "--model", "team/typo"], {}, "no model team/typo.* team/large"),
        (["claude", "--model", "typo"], {}, "no model typo.* team/large"),
        (["claude", "--thinking-budget", "-1"], {}, "--thinking-budget -1"),
        (["claude"], {"MLXSERVE_API_KEY": "wrong"}, "needs its API key"),
        (["opencode"], {"OPENCODE_CONFIG_CONTENT": "[]"}, "OPENCODE_CONFIG_CONTENT is set, but not"),
    ],
)
def test_refusals(launch, monkeypatch, words, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(MlxserveError, match=cause):
        launch(*words)


def test_no_server_is_started_in_vain(cli, models, monkeypatch):
    monkeypatch.delattr("mlxserve.cli.launch.command.temporary_server")
    with pytest.raises(MlxserveError, match="context of 16,383"):
        cli("launch", "codex", "--model", models / "team/tiny")
    with pytest.raises(MlxserveError, match="mlxserve pull team/absent"):
        cli("launch", "codex", "--model", "team/absent", "--print")
    monkeypatch.setattr("mlxserve.cli.client.Client.health", lambda _: None)
    with pytest.raises(MlxserveError, match="only on loopback"):
        cli("launch", "codex", "--host", "studio.invalid")


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("exit 7", 7),
        ("kill -KILL $$", 137),
        ("kill -INT $$", 130),  # it does not inherit an ignored Ctrl-C
        ("kill -TERM $PPID; exec sleep 60", 143),
    ],
)
def test_the_exit_status_is_the_agents(agents, script, status):
    agents(script)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        assert run_in_foreground(["claude"], os.environ) == status
    finally:
        signal.signal(signal.SIGINT, before)


def test_its_own_server_outlives_ctrl_c_and_ends_with_the_agent(agents, small_toy, tmp_path):
    agents('trap "" INT; echo "$ANTHROPIC_BASE_URL"; read line; exit 7')
    command = [*COMMAND, "launch", "claude", "--model", str(small_toy())]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        client = Client(process.stdout.readline().strip())
        client.http.headers["Authorization"] = f"Bearer {KEY}"
        server = psutil.Process(client.http.get("/health").json()["pid"])
        assert client.url.endswith(os.environ["MLXSERVE_PORT"]) and KEY not in "".join(server.cmdline())
        os.killpg(process.pid, signal.SIGINT)
        assert client.chat([user(filler(600))], enable_thinking=False).content == ANSWER
        client.http.close()
        output, notes = process.communicate("\n", 60)
    assert (process.returncode, output) == (7, "") and not server.is_running()
    assert "INFO" not in notes and "finish stop" in (tmp_path / "home/logs/mlxserve.log").read_text()
    assert list((tmp_path / "home/cache").rglob("span-*"))


def test_opencode_is_told_whether_the_model_sees(given, cli, serve, seer):
    def inputs(variables):
        return opencode_config(variables)["provider"]["mlxserve"]["models"]["local"]["modalities"]["input"]

    assert inputs(given("opencode")[1]) == ["text"]
    cli("--port", httpx.URL(serve(seer()).url).port, "launch", "opencode")
    assert inputs(recorded("opencode")[1]) == ["text", "image"]
