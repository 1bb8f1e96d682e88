"""`mlxserve chat` and `mlxserve answer-now`."""

import contextlib
import os
import re
import select
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator

import click

from mlxserve.cli.client import CONNECTION_FLAGS, Client
from mlxserve.cli.options import current_settings, given_flags, with_settings
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError

_HELP = (
    "Enter answers now, and Ctrl-C stops a reply. Commands: /budget N, /seconds N, /model NAME, /new, /quit"
)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model must not drive the terminal
_NUMBER_COMMANDS = {"/budget": "thinking_budget", "/seconds": "thinking_seconds"}


@with_settings(*CONNECTION_FLAGS)
@click.command("answer-now")
def answer_now(**_flags: object) -> None:
    """Make whatever is thinking answer now, in any app."""
    client = Client.of(current_settings())
    thinking = [entry for entry in client.call("/v1/requests")["data"] if entry["state"] != "answering"]
    for entry in thinking:
        _end_thinking(client, entry["id"])
        click.echo(f"{entry['id']} answers after {entry['thinking_tokens']} tokens of thinking.")
    if not thinking:
        click.echo("Nothing is thinking.")


@with_settings(*CONNECTION_FLAGS, "model", "thinking_budget", "thinking_seconds", "pace_thinking")
@click.command()
def chat(**_flags: object) -> None:
    """Chat with the running server."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives input() line editing)

    settings = current_settings()
    client = Client.of(settings)
    models = [model["id"] for model in client.call("/v1/models")["data"]]
    fields = {
        name: getattr(settings, name)
        for name in ("model", "pace_thinking", *_NUMBER_COMMANDS.values())
        if name in given_flags()
    }
    messages: list[Json] = []
    click.secho(f"{fields.get('model') or next(iter(models), 'default')} at {client.url}\n{_HELP}", dim=True)
    while (line := _read_line()) not in (None, "/quit"):
        try:
            if line and line.startswith("/"):
                click.secho(_run_command(line, fields, messages, models), dim=True)
            elif line:
                asked = {"role": "user", "content": line}
                messages += [asked, _reply(client, {**fields, "messages": [*messages, asked]})]
        except MlxserveError as error:
            click.secho(f"\n{error}", fg="red", err=True)
        except KeyboardInterrupt:
            click.secho("\nStopped.", dim=True)


def _read_line() -> str | None:
    try:
        click.echo()
        lines = [input("> ")]
        while sys.stdin.isatty() and select.select([sys.stdin], [], [], 0.02)[0]:  # the rest of a paste
            lines.append(input())
        return "\n".join(lines).strip()
    except (EOFError, KeyboardInterrupt):
        click.echo()
        return None


def _run_command(line: str, fields: Json, messages: list[Json], models: list[str]) -> str:
    command, _, value = line.partition(" ")
    if command == "/new":
        messages.clear()
        return "A new chat."
    if command == "/model":
        fields |= {"model": value} if value else {}
        return f"Using {value}." if value else "\n".join(models)
    if command in _NUMBER_COMMANDS and re.fullmatch(r"(\d+(\.\d+)?)?", value):
        fields[_NUMBER_COMMANDS[command]] = float(value) if value else None
        return f"{_NUMBER_COMMANDS[command]} is {value or 'left to the server'}."
    return _HELP


def _reply(client: Client, body: Json) -> Json:
    turn = {"role": "assistant", "content": "", "reasoning_content": ""}
    seen: Json = {}

    def request_answer() -> None:
        seen["wants_answer"] = True
        if "id" in seen:  # it has none until the server takes it
            _end_thinking(client, seen["id"])

    with _on_enter(request_answer):
        for chunk in client.stream(body | {"reasoning_format": "separate"}):
            if "id" not in seen and "wants_answer" in seen:
                _end_thinking(client, chunk["id"])
            seen.update(chunk)
            delta = chunk["choices"][0]["delta"] if chunk["choices"] else {}
            for field in ("reasoning_content", "content"):
                if text := delta.get(field):
                    begins_answer = field == "content" and not turn["content"]
                    gap = "\n\n" if begins_answer and turn["reasoning_content"] else ""
                    click.secho(gap + _CONTROL_CHARACTERS.sub("", text), nl=False, dim=field != "content")
                    turn[field] += text
    if "usage" not in seen or not turn["content"]:
        raise MlxserveError("The reply ended with no answer.")
    click.secho(f"\n\n{_figures(seen)}", dim=True)
    return turn


def _figures(end: Json) -> str:
    usage, thinking = end["usage"], end["thinking"]
    cached = usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]
    thought = (
        f" ({thinking['tokens']} thinking, ended by {thinking['ended_by']})" if thinking["ended_by"] else ""
    )
    speed = end["timings"]["predicted_per_second"]
    return f"{usage['completion_tokens']} tokens{thought} · {cached:.0%} cached · {speed:.1f} tok/s"


def _end_thinking(client: Client, reply_id: str) -> None:
    with contextlib.suppress(MlxserveError):  # it has just finished
        client.call(f"/v1/requests/{reply_id}/answer-now", {})


@contextlib.contextmanager
def _on_enter(action: Callable[[], None]) -> Iterator[None]:
    if not sys.stdin.isatty():
        yield
        return
    keyboard, over = sys.stdin.fileno(), threading.Event()

    def watch() -> None:
        while not over.is_set():
            if select.select([keyboard], [], [], 0.05)[0] and os.read(keyboard, 1) in (b"\n", b"\r"):
                action()

    before, watcher = termios.tcgetattr(keyboard), threading.Thread(target=watch, daemon=True)
    tty.setcbreak(keyboard)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        termios.tcsetattr(keyboard, termios.TCSAFLUSH, before)
        watcher.join(1)
