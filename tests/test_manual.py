"""The manual is true: its links lead somewhere, its flags exist, and its commands run, on toys."""

import ast
import contextlib
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import anthropic
import click
import httpx
import ollama
import openai
import pytest

from mlxserve.cli.app import mlxserve
from mlxserve.cli.client import Client
from mlxserve.cli.launch.agents import AGENTS
from mlxserve.cli.options import current_settings, given_flags
from mlxserve.config.sources import config_file, load_configuration
from mlxserve.models.hub_cache import snapshot_folder
from support import encoder_toys
from support.adapters import train
from support.harness import ANSWER, QUESTION, Server
from support.pdfs import pdf
from support.pdfs import words as words_of_a_pdf
from support.ranks import Cluster
from support.vision_toys import picture

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MANUAL = "\n".join(PAGES.values())
FENCED = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
MODEL = re.compile(r"(?:mlx-community|HuggingFaceTB|sentence-transformers)/[\w.-]+|\bID$")
RUN_AGENT = "mlxserve.cli.launch.command.run_in_foreground"

PRINTS = {
    "answer-now": "Nothing is thinking",
    "bench": '"model": "TOY".*"results": .\\s+{',
    "cache": r"\d B (in|from) /",
    "chat": ANSWER,
    "config": "thinking_budget = ",
    "doctor": "TOY",
    "inspect": "TOY.*fits",
    "launch": "TOY",
    "list": "TOY.*default",
    "pull": "TOY .* is in /",
    "run": ANSWER,
    "status": "TOY",
}
"""What each subcommand's examples must print, as a pattern."""


def blocks(language):
    return [text for name, text in FENCED.findall(MANUAL) if name == language]


def commands(program):
    lines = [line.partition(" #")[0].strip() for block in blocks("sh") for line in block.splitlines()]
    quoted = re.findall(r"`([^`]+)`", FENCED.sub("", MANUAL))
    return sorted({text for text in [*lines, *quoted] if text.startswith(f"{program} ")})


def flags_of(command):
    own = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
    inner = command.commands.values() if isinstance(command, click.Group) else ()
    return own.union(*map(flags_of, inner))


def with_its_files(command, folder, model):
    """Makes the files that the command names, and names a toy in place of an embedding model."""
    (folder / "report.pdf").write_bytes(pdf(words_of_a_pdf("Total: 42")))
    (folder / "shot.png").write_bytes(picture(1))
    if "tunes" in command:
        train(model, folder / "tunes" / "support")
    if "--embedding-model" in command and "bench" not in command:
        return f"mlxserve --embedding-model {encoder_toys.build(folder / 'encoder', 'bert')}"
    return command.replace("~/.lmstudio/models", str(folder))


@contextlib.contextmanager
def server_in_this_process(api_key, **settings):
    """For `temporary_server`, whose own process takes seconds to start. test_bench.py runs the real one."""
    with Server(**{"model": current_settings().model} | given_flags() | settings) as server:
        yield Client(server.url, api_key)


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            file = (page.parent / target).resolve() if target else page
            assert file.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.+)", PAGES.get(file, ""), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in ("", *slugs), f"{page.name}: {target}#{anchor}"


def test_flags_and_make_targets_exist():
    ours = re.sub(r"`uv tool [^`]*`|mlx.launch .*", "", MANUAL)
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]+(?![\w/-])", ours)) <= {"--help", *flags_of(mlxserve)}
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {command.split()[1] for command in commands("make")} <= set(targets)


# The service's commands would change the real launchd of a Mac. test_service.py runs them against a stand-in.
@pytest.mark.parametrize("command", [text for text in commands("mlxserve") if " service" not in text])
def test_a_command_runs(command, shared_thinker, small_toy, seer, serve, cli, monkeypatch, tmp_path):
    monkeypatch.setattr("mlxserve.cli.bench.command.temporary_server", server_in_this_process)
    monkeypatch.setenv("MLXSERVE_MODEL", str(small_toy()))
    monkeypatch.setenv("MLXSERVE_PORT", str(httpx.URL(shared_thinker.url).port))
    command = re.sub(r"http://[\d.:]+", shared_thinker.url, MODEL.sub(str(small_toy()), command)).partition(
        " > "
    )[0]
    command = re.sub(r"--url$", f"--url {shared_thinker.url}", command)
    monkeypatch.chdir(tmp_path)
    command = with_its_files(command, tmp_path, small_toy())
    words = shlex.split(command)[1:]
    if "--image" in words:
        words[words.index("--model") + 1] = str(seer())
        monkeypatch.setenv("MLXSERVE_PORT", str(httpx.URL(serve(seer()).url).port))
    if words[0] in ("load", "unload"):
        assert cli(*words).stdout.endswith(f" is {words[0]}ed.\n")
        cli("load")
    elif "--shard" in words:
        each = {0: {"flags": words}}
        with Cluster(tmp_path, small_toy(), "--shard", "auto", each=each) as cluster:
            assert cluster.chat().content == ANSWER
    elif words[0].startswith("--"):
        with mock.patch("mlxserve.cli.app.serve") as served:
            cli(*words)
        with Server(**{"model": small_toy()} | served.call_args.args[0] | {"port": 0}) as server:
            assert server.chat().content == ANSWER
    elif words[0] == "rm":  # it deletes only what was downloaded
        snapshot = shutil.copytree(small_toy(), snapshot_folder("team/toy", "a" * 40))
        monkeypatch.setattr("mlxserve.cli.downloads._has_terminal", lambda: True)
        cli(*("team/toy" if word == str(small_toy()) else word for word in words), typed="y\n")
        assert not snapshot.exists()
    elif words[0] == "launch" and "--print" not in words:
        with mock.patch("shutil.which"), mock.patch(RUN_AGENT, return_value=0) as run_agent:
            cli(*words)
        assert run_agent.call_args.args[0][0] in AGENTS
    else:
        briefly = ["--rounds", 1, "--tokens", 32, "--work", "decode"] if words[0] == "bench" else []
        printed = cli(*words, *briefly, typed="Hi\n").stdout
        assert re.search(PRINTS[words[0]].replace("TOY", re.escape(small_toy().name)), printed, re.DOTALL), (
            printed
        )


@pytest.mark.skipif(not shutil.which("curl"), reason="no curl here")
def test_the_readmes_request(serve, small_toy):
    [command] = [text for text in commands("curl") if text in PAGES[ROOT / "README.md"]]
    server = serve(small_toy(), temperature=0)
    words = shlex.split(command.replace("http://127.0.0.1:8080", server.url))
    reply = json.loads(subprocess.run([*words, "--noproxy", "*"], capture_output=True, check=True).stdout)
    assert f'"thinking": {json.dumps(reply["thinking"])}' in PAGES[ROOT / "README.md"]


@pytest.mark.skipif(not shutil.which("curl"), reason="no curl here")
def test_the_request_for_embeddings(serve, small_toy, tmp_path):
    [command] = [text for text in commands("curl") if "/v1/embeddings" in text]
    server = serve(small_toy(), models_dir=[encoder_toys.build(tmp_path / "models" / "sole", "bert").parent])
    words = shlex.split(command.replace("http://127.0.0.1:8080", server.url))
    reply = json.loads(subprocess.run([*words, "--noproxy", "*"], capture_output=True, check=True).stdout)
    assert (reply["model"], len(reply["data"])) == ("sole", 2)


def test_the_python_examples(shared_thinker, small_toy, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    for example in blocks("python"):
        example = MODEL.sub(str(small_toy()), example).replace("http://127.0.0.1:8080", shared_thinker.url)
        names = {"openai": openai, "anthropic": anthropic, "ollama": ollama, "messages": QUESTION}
        exec(
            compile(ast.Interactive(ast.parse(example).body), "example", "single"), names
        )  # prints each value
    printed = capsys.readouterr().out
    assert "ThinkingReport(budget=64, tokens=64, ended_by='budget')" in printed
    assert printed.count(ANSWER) == 4 and "'tokens': 64, 'ended_by': 'budget'" in printed


def test_the_config_examples():
    config_file().parent.mkdir()
    budgets = []
    for example in blocks("toml"):
        config_file().write_text(example)
        settings = load_configuration({}).settings
        sections = [*map(settings.for_model, settings.per_model)]
        presets = map(settings.with_preset, settings.presets.values())
        budgets.append([each.thinking_budget for each in (settings, *sections, *presets)])
    assert budgets == [[None, 64, 8192], [512, 128], [None, 64]]
