"""`mlxserve launch`."""

import contextlib
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace

import click

from mlxserve.cli.client import CONNECTION_FLAGS, Client
from mlxserve.cli.connection import OWN_SERVER_FLAGS, is_running, model_to_start, typed_model
from mlxserve.cli.launch.agents import AGENTS, Agent
from mlxserve.cli.launch.foreground import run_in_foreground
from mlxserve.cli.launch.invocation import USERS_KEY_VARIABLE, invocation_of, table_variables
from mlxserve.cli.launch.target import Target, planned_target, served_target
from mlxserve.cli.options import current_settings, given_flags, with_settings
from mlxserve.cli.temporary_server import temporary_server
from mlxserve.config.settings import Settings
from mlxserve.errors import MlxserveError
from mlxserve.system.logs import log_file


@with_settings(*CONNECTION_FLAGS, "model", "thinking_budget", *OWN_SERVER_FLAGS)
@click.command(short_help="Run a coding agent on a local model.")
@click.argument("program", type=click.Choice(list(AGENTS)))
@click.argument("arguments", metavar="[-- ARGS]", nargs=-1, type=click.UNPROCESSED)
@click.option("--print", "only_print", is_flag=True, help="Print the agent's command, and start nothing.")
def launch(program: str, arguments: tuple[str, ...], only_print: bool, **_flags: object) -> None:
    """Run a coding agent on the running server, or on one that lasts as long as the agent.

    ARGS go to the agent.
    """
    agent, settings = AGENTS[program], current_settings()
    if only_print:
        _print_command(agent, settings, arguments)
        return
    if not shutil.which(program):
        install = f"npm install -g {agent.npm_package}"
        raise MlxserveError(f"There is no {program} on the PATH. Install {agent.title} with: {install}")
    running = _running_target(settings)
    with contextlib.nullcontext(running) if running else _own_server(settings) as target:
        invocation = invocation_of(agent, target, arguments, os.environ)
        _note(
            f"{agent.title} uses {target.model} at {target.url}, with {target.context:,} tokens of context."
        )
        status = run_in_foreground(invocation.words, invocation.environment(os.environ, settings.key))
    sys.exit(status)


def _print_command(agent: Agent, settings: Settings, arguments: tuple[str, ...]) -> None:
    target = _running_target(settings) or _target_to_start(settings)
    if settings.key and os.environ.get(USERS_KEY_VARIABLE, "").strip() != settings.key:
        _note(f"The key is not printed. Set {USERS_KEY_VARIABLE} to it before you run this.")
    inherited = dict(os.environ)
    for name in table_variables(agent):
        if inherited.pop(name, None):
            _note(f"Your own {name} may hold keys, so it is left out. Merge the two before you run this.")
    click.echo(invocation_of(agent, target, arguments, inherited).as_shell(needs_key=bool(settings.key)))


def _target_to_start(settings: Settings) -> Target:
    """For --print with no server running. It tells the user how to start one."""
    entry, flags = model_to_start(typed_model(), may_download=False)
    target = planned_target(Client.of(settings).url, entry, _given_budget(settings))
    command = ["mlxserve", "--model", flags["model"], "--port", str(settings.port)]
    if "context_size" in given_flags():
        command += ["--context-size", str(settings.context_size)]
    _note(f"No server answers at {target.url} yet. Start one with: {shlex.join(command)}")
    return target


def _running_target(settings: Settings) -> Target | None:
    """None if no server answers, and one could be started on this machine."""
    client = Client.of(settings)
    if not is_running(client):
        return None
    return served_target(client, settings, _given_budget(settings))


@contextlib.contextmanager
def _own_server(settings: Settings) -> Iterator[Target]:
    entry, flags = model_to_start(typed_model())
    target = planned_target(Client.of(settings).url, entry, _given_budget(settings))
    _note(f"Starting a server for {entry.model.name}. Its log is {log_file()}")
    with temporary_server(settings.key, port=settings.port, **flags) as client:
        yield replace(target, url=client.url)
        if not client.health():
            _note(f"The server ended before the agent did. See {log_file()}")


def _given_budget(settings: Settings) -> int | None:
    """Only the flag counts. The server applies a budget from the config file or a variable by itself."""
    return settings.thinking_budget if "thinking_budget" in given_flags() else None


def _note(text: str) -> None:
    click.secho(text, dim=True, err=True)
