"""`--help` and shell completion."""

import re

import click
import pytest
from click.shell_completion import ShellComplete

from mlxserve.cli.app import mlxserve
from mlxserve.cli.options import current_settings
from mlxserve.config.settings import NAMES, flag_name


def paths(command, words=()):
    yield words
    for name, inner in getattr(command, "commands", {}).items():
        yield from paths(inner, (*words, name))


@pytest.mark.parametrize("words", list(paths(mlxserve)), ids=" ".join)
def test_every_command_has_help(cli, words):
    text = cli(*words, "--help").stdout
    assert text.startswith("Usage:") and "VALUE" not in text and "--no-allow" not in text
    assert not re.search(r"\w\.\.\.$", text, re.MULTILINE), "a command's summary is cut"


def test_an_example_and_the_commands_come_before_every_flag(cli):
    text = cli("--help").stdout
    assert text.index("mlxserve --thinking-budget 64") < text.index("Commands:") < text.index("Thinking:")
    assert all(re.search(rf"^  {flag_name(name)}\s", text, re.MULTILINE) for name in NAMES)
    for shown in (
        "--kv-bits [4|8]",
        "--cache-size SIZE",
        "--idle-unload DURATION",
        "--thinking-budget N",
        "--top-p NUMBER",
        "--models-dir PATH",
        "--prewarm / --no-prewarm",
    ):
        assert shown in text


def test_a_negative_form_that_is_not_listed_still_works(monkeypatch):
    monkeypatch.setenv("MLXSERVE_PACE_THINKING", "true")
    with mlxserve.make_context("mlxserve", ["--no-pace-thinking"]):
        assert current_settings().pace_thinking is False


def test_ollamas_names_for_commands():
    found = [
        mlxserve.get_command(click.Context(mlxserve), name).name for name in ("ls", "ps", "show", "stop")
    ]
    assert found == ["list", "status", "inspect", "unload"]


@pytest.mark.parametrize(
    ("words", "typed", "offered"),
    [([], "un", ["unload"]), (["serve"], "--kv", ["--kv-bits"]), (["--speculate"], "l", ["lookup"])],
)
def test_completion(words, typed, offered):
    shell = ShellComplete(mlxserve, {}, "mlxserve", "_MLXSERVE_COMPLETE")
    assert [item.value for item in shell.get_completions(words, typed)] == offered
