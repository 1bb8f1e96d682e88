"""`mlxserve service`, against a stand-in launchctl that runs the real daemon in a bare environment."""

import json
import os
import plistlib
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from mlxserve.cli.app import mlxserve
from mlxserve.cli.service.plist import agent_path
from mlxserve.config.sources import config_file
from mlxserve.system.logs import log_file
from support.harness import ANSWER, Client, free_port, until


def service(*words):
    result = CliRunner().invoke(mlxserve, ["service", *map(str, words)])
    return result.exit_code, result.output + str(result.exception or "")


def put_on_path(name, script, folder, monkeypatch):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


STAND_IN = Path(__file__).parents[1] / "support" / "launchctl.py"


@pytest.fixture
def launchd(tmp_path, monkeypatch):
    put_on_path(
        "launchctl",
        f'exec "{sys.executable}" -I -S "{STAND_IN}" "$@"',
        tmp_path,
        monkeypatch,
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FAKE_LAUNCHD", str(tmp_path))
    monkeypatch.setattr("mlxserve.system.host.is_macos", lambda: True)
    monkeypatch.setattr("mlxserve.cli.service.launchctl.RETRY_SECONDS", 0.2)
    monkeypatch.setattr("mlxserve.cli.service.command._LOADING_SECONDS", 120)
    yield tmp_path
    service("uninstall")


def test_a_short_name_is_saved_whole(launchd, small_toy, monkeypatch):
    shutil.copytree(small_toy(), launchd / "models" / "team" / "Toy")
    monkeypatch.setattr("mlxserve.cli.service.command._start", lambda _settings: None)
    service("install", "--models-dir", launchd / "models", "--model", "toy", "--port", free_port())
    assert 'model = "team/Toy"' in config_file().read_text()


def test_a_rank_keeps_its_place_in_the_config_file(launchd, small_toy, monkeypatch):
    monkeypatch.chdir(launchd)
    monkeypatch.setenv("MLXSERVE_CLUSTER_KEY", "sesame")
    Path("hosts.json").write_text(json.dumps([[f"127.0.0.1:{free_port()}"] for _ in range(2)]))
    flags = ["--model", small_toy(), "--port", free_port(), "--shard", "auto", "--hostfile", "hosts.json"]
    assert "needs --rank and --hostfile" in service("install", *flags)[1]
    assert "This rank has started" in service("install", *flags, "--rank", 1)[1]
    until(lambda: log_file().exists() and "Rank 1 is joining rank 0" in log_file().read_text())
    assert "sesame" not in CliRunner().invoke(mlxserve, ["config"]).output


def test_a_services_life(launchd, small_toy):
    port = free_port()
    client = Client(f"http://127.0.0.1:{port}")
    client.http.headers["x-api-key"] = "sesame"
    (launchd / "disabled").touch()
    (launchd / "pending").touch()
    assert service("install", "--model", small_toy(), "--port", port, "--api-key", "sesame")[0] == 0
    assert service("install", "--thinking-budget", 5) == (
        0,
        f"The service is running at {client.url}\nIts settings are in {config_file()}\n",
    )
    assert (client.chat().reasoning_tokens, config_file().stat().st_mode & 0o077) == (5, 0)
    assert "sesame" not in agent_path().read_text() + (launchd / "home/logs/mlxserve.log").read_text()

    crashed = client.http.get("/health").json()["pid"]
    assert str(crashed) in service("status")[1]
    os.kill(crashed, signal.SIGKILL)
    until(lambda: client.is_healthy() and client.http.get("/health").json()["pid"] != crashed)

    assert service("stop")[0] == 0 and not client.is_healthy() and "stopped" in service("status")[1]
    assert service("start")[0] == 0 and client.chat().content == ANSWER
    assert service("uninstall")[0] == 0 and not client.is_healthy() and not agent_path().exists()


def test_a_permanent_error_is_named_and_does_not_loop(launchd, small_toy, monkeypatch):
    monkeypatch.setattr("mlxserve.cli.client.HEALTH_SECONDS", 0.2)  # what holds the port never answers
    port = free_port()
    assert service("install", "--model", small_toy(), "--port", port)[0] == service("stop")[0] == 0
    with socket.create_server(("127.0.0.1", port)):
        assert f"Port {port} is in use" in service("install")[1]
        status, said = service("start")
    assert status == 1 and f"Port {port} is in use" in said and (launchd / "exit").read_text() == "0"
    assert f"not running: Port {port}" in service("status")[1]
    assert service("restart")[0] == 0


@pytest.mark.parametrize(("fault", "cause"), [("no-gui", "desktop session"), ("broken", "Login Items")])
def test_what_launchd_refuses_is_explained(launchd, small_toy, fault, cause, monkeypatch):
    monkeypatch.setattr("mlxserve.cli.service.launchctl.RETRY_SECONDS", 0)
    (launchd / fault).touch()
    status, said = service(
        "install",
        "--model",
        small_toy(),
        "--port",
        free_port(),
        "--models-dir",
        launchd / "Documents" / "models",
    )
    assert status == 1 and cause in said and "out of ~/Documents" in said


def test_the_plist(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("MLXSERVE_HOME", str(tmp_path / "A & B <home>"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", "/models")
    monkeypatch.setenv("MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS", "1000")
    monkeypatch.setenv("HF_TOKEN", "secret")
    text = cli("service", "plist").stdout
    agent = plistlib.loads(text.encode())
    assert (agent["ProgramArguments"][0], agent["ProcessType"]) == (sys.executable, "Interactive")
    assert agent["EnvironmentVariables"]["MLXSERVE_HOME"] == str(tmp_path / "A & B <home>")
    assert agent["EnvironmentVariables"]["HF_HOME"] == "/models" and "secret" not in text
    assert agent["EnvironmentVariables"]["MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS"] == "1000"


@pytest.mark.parametrize("login", ["", "me:secret@"])
def test_the_service_gets_the_mirror_but_no_login(cli, monkeypatch, login):
    monkeypatch.setenv("HF_ENDPOINT", mirror := f"https://{login}mirror.example")
    variables = plistlib.loads(cli("service", "plist").stdout.encode())["EnvironmentVariables"]
    assert variables.get("HF_ENDPOINT") == (None if login else mirror)


PRINT_PLACES = """
import os
from huggingface_hub import constants as hub
from mlxserve.system.host import state_folder
ours = map(state_folder, ("config", "cache", "logs"))
print(list(map(os.path.abspath, (*ours, hub.HF_HUB_CACHE, hub.HF_XET_CACHE, hub.HF_TOKEN_PATH))))
"""
PRINT_PLIST = "from mlxserve.cli.service.plist import render_plist; print(render_plist().decode())"


@pytest.mark.parametrize(
    "variables",
    [
        {"XDG_CONFIG_HOME": "{}/config", "XDG_CACHE_HOME": "{}/cache", "XDG_STATE_HOME": "{}/state"},
        # platformdirs ignores such values, and the hub's client follows them.
        {"XDG_CONFIG_HOME": "relative", "XDG_CACHE_HOME": "~/cache", "HUGGINGFACE_HUB_CACHE": "models"},
        {"MLXSERVE_HOME": "relative", "DISK": "{}/disk", "HF_HOME": "$DISK/hf", "HF_TOKEN_PATH": "~/token"},
    ],
    ids=["xdg", "relative", "expanded"],
)
def test_the_service_finds_the_files_that_install_saw(variables, tmp_path):
    def python(code, environment, folder):
        environment = environment | {"PYTHONPATH": str(Path(__file__).parents[2])}
        return subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=folder)

    shell = {name: value.format(tmp_path) for name, value in (variables | {"HOME": "{}/user"}).items()}
    at_install, _, plist = python(PRINT_PLACES + PRINT_PLIST, shell, tmp_path).partition(b"\n")
    assert python(PRINT_PLACES, plistlib.loads(plist)["EnvironmentVariables"], "/").strip() == at_install


def test_off_macos_the_commands_say_so(monkeypatch):
    monkeypatch.setattr("mlxserve.system.host.is_macos", lambda: False)
    for command in ("install", "uninstall", "start", "stop", "restart", "status", "logs"):
        status, said = service(command)
        assert status == 1 and "only on macOS" in said


@pytest.mark.parametrize("command", mlxserve.commands["service"].commands)
def test_help_works_off_macos(command, monkeypatch):
    monkeypatch.setattr("mlxserve.system.host.is_macos", lambda: False)
    status, said = service(command, "--help")
    assert status == 0 and f"service {command} [OPTIONS]" in said


def test_sleep_is_held_off_only_while_working(serve, small_toy, tmp_path, monkeypatch):
    put_on_path("caffeinate", f'echo "$@" > "{tmp_path}/held"; exec sleep 600', tmp_path, monkeypatch)
    monkeypatch.setattr("mlxserve.system.host.is_macos", lambda: True)
    server = serve(small_toy("plain", "runaway"))
    awake = server.daemon.device.awake
    until(lambda: not awake._caffeinate)
    stream, _ = server.start_thinking()
    until(
        lambda: (tmp_path / "held").exists() and (tmp_path / "held").read_text() == f"-i -w {os.getpid()}\n"
    )
    stream.close()
    first = awake._caffeinate
    server.chat(thinking_budget=0, max_tokens=8)
    assert awake._caffeinate is first, "a client's next request finds the Mac still awake"
    until(lambda: not awake._caffeinate)


def test_install_refuses_speculate_model_without_a_drafter(launchd, small_toy):
    status, output = service("install", "--model", small_toy(), "--speculate", "model", "--port", free_port())
    assert status and "--speculate model needs a drafter" in output and "--draft-model" in output
    assert not config_file().exists() and not agent_path().exists()
