"""`mlxserve chat` and `mlxserve answer-now`."""

import contextlib
import re
import sys

import click

from mlxserve.cli import keyboard, replies
from mlxserve.cli.client import CONNECTION_FLAGS, Client
from mlxserve.cli.connection import running_or_own_server, served_model, typed_model
from mlxserve.cli.options import current_settings, with_settings
from mlxserve.config.settings import Settings
from mlxserve.core.request import EFFORTS, Json
from mlxserve.errors import MlxserveError

_HELP = """Enter answers now, and Ctrl-C stops a reply.
Commands: /budget N, /seconds N, /think on|off|EFFORT, /sure on|off, /system TEXT, /model NAME, /new, /quit"""
_COMMAND = re.compile(r"(/[\w?]*)(?:\s+(.*))?", re.DOTALL)  # a path such as /usr/bin is not one


@with_settings(*CONNECTION_FLAGS)
@click.command("answer-now")
def answer_now(**_flags: object) -> None:
    """End the thinking of every running request, from any app."""
    client = Client.of(current_settings())
    thinking = [entry for entry in client.call("/v1/requests")["data"] if entry["state"] != "answering"]
    for entry in thinking:
        _end_thinking(client, entry["id"])
        click.echo(f"{entry['id']} answers after {entry['thinking_tokens']} tokens of thinking.")
    if not thinking:
        click.echo("Nothing is thinking.")


@with_settings(*replies.FLAGS)
@click.command(short_help="Chat in the terminal.")
@replies.system_option
def chat(system: str, **_flags: object) -> None:
    """Chat in the terminal, with the running server or with one of its own."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives input() line editing)

    settings = current_settings()
    is_piped, has_failed = not sys.stdin.isatty(), False
    with running_or_own_server(settings, typed_model()) as (client, model):
        conversation = _Conversation(client, settings, model, system)
        click.secho(f"{model} at {client.url}\n{_HELP}", dim=True)
        if is_piped:
            click.echo("Each line is a message. To send them as one, use: mlxserve run", err=True)
        while (line := keyboard.read_message()) not in (None, "/quit", "/bye"):
            try:
                conversation.handle(line or "")
            except MlxserveError as error:
                click.secho(f"\n{error}", fg="red", err=True)
                has_failed = True
            except KeyboardInterrupt:
                click.secho("\nStopped.", dim=True)
    if is_piped and has_failed:
        sys.exit(1)


class _Conversation:
    def __init__(self, client: Client, settings: Settings, model: str, system: str) -> None:
        self._client, self._settings, self._system = client, settings, system
        self._fields = replies.request_fields(settings, model)
        self._messages: list[Json] = []

    def handle(self, line: str) -> None:
        if command := _COMMAND.fullmatch(line):
            click.secho(self._run_command(command[1], command[2] or ""), dim=True)
        elif line:
            self._ask(line)

    def _ask(self, text: str) -> None:
        messages = [*self._messages, {"role": "user", "content": text}]
        reply = _stream_reply(
            self._client, self._fields | {"messages": replies.with_system(self._system, messages)}
        )
        self._messages = [*messages, reply.message]
        cut_note = " · cut by the token limit" if reply.was_cut else ""
        click.secho(f"\n\n{_figures(reply.fields)}{cut_note}", dim=True)

    def _run_command(self, command: str, value: str) -> str:
        """Returns the text to show: a confirmation, or the help for a command that is not understood."""
        match command:
            case "/new":
                self._messages = []
                return "A new chat."
            case "/system":
                self._system = value
                return "The system message is set." if value else "There is no system message now."
            case "/think" if value in ("", "on", "off", *EFFORTS):
                self._fields["enable_thinking"] = value != "off" if value else None
                self._fields["reasoning_effort"] = value if value in EFFORTS else None
                return f"Thinking is {value or 'left to the server'}."
            case "/sure" if value in ("", "on", "off"):
                self._fields["stop_thinking_when_sure"] = value == "on" if value else None
                return f"stop_thinking_when_sure is {value or 'left to the server'}."
            case "/model" if value:
                self._fields["model"] = served_model(self._client, self._settings, value)["id"]
                return f"Using {self._fields['model']}."
            case "/model":
                return "\n".join(model["id"] for model in self._client.call("/v1/models")["data"])
            case "/budget" if re.fullmatch(r"\d{0,9}", value):
                self._fields["thinking_budget"] = int(value) if value else None
                return f"thinking_budget is {value or 'left to the server'}."
            case "/seconds" if re.fullmatch(r"(\d{1,9}(\.\d+)?)?", value):
                self._fields["thinking_seconds"] = float(value) if value else None
                return f"thinking_seconds is {value or 'left to the server'}."
        return _HELP


def _stream_reply(client: Client, body: Json) -> replies.StreamedReply:
    reply = replies.StreamedReply(thoughts_to=sys.stdout, answer_to=sys.stdout)
    wants_answer = False

    def request_answer() -> None:
        nonlocal wants_answer
        wants_answer = True
        if "id" in reply.fields:  # a reply has no id until its first chunk arrives
            _end_thinking(client, reply.fields["id"])

    with keyboard.on_enter(request_answer):
        for chunk in client.stream(body):
            is_first = not reply.fields
            reply.show(chunk)
            if is_first and wants_answer:
                _end_thinking(client, chunk["id"])
    reply.check_answered()
    return reply


def _figures(end: Json) -> str:
    usage, thinking = end["usage"], end["thinking"]
    cached = usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]
    thought = (
        f" ({thinking['tokens']} thinking, ended by {thinking['ended_by']})" if thinking["ended_by"] else ""
    )
    speed = end["timings"]["predicted_per_second"]
    return f"{usage['completion_tokens']} tokens{thought} · {cached:.0%} cached · {speed:.1f} tok/s"


def _end_thinking(client: Client, reply_id: str) -> None:
    with contextlib.suppress(MlxserveError):  # the reply may have just finished
        client.call(f"/v1/requests/{reply_id}/answer-now", {})
