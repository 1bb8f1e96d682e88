"""`mlxserve run`."""

import sys

import click

from mlxserve.cli import replies
from mlxserve.cli.connection import running_or_own_server
from mlxserve.cli.options import current_settings, with_settings
from mlxserve.core.limits import MAX_BODY_BYTES
from mlxserve.errors import MlxserveError
from mlxserve.system.host import decode_text


@with_settings(*replies.FLAGS)
@click.command(short_help="Answer one question, from the command line or a pipe.")
@click.argument("prompt", nargs=-1)
@replies.system_option
def run(prompt: tuple[str, ...], system: str, **_flags: object) -> None:
    """Answer once. PROMPT and all of standard input are one message.

    The answer goes to standard output, and the thinking to standard error.

    \b
    Example:
      git diff | mlxserve run "Write a commit message."
    """
    settings = current_settings()
    text = "\n\n".join(part for part in (" ".join(prompt), _piped_text()) if part.strip())
    if not text:
        raise click.UsageError("Give a PROMPT, or pipe some text in. For a conversation, run: mlxserve chat")
    messages = replies.with_system(system, [{"role": "user", "content": text}])
    reply = replies.StreamedReply(thoughts_to=sys.stderr, answer_to=sys.stdout)
    with running_or_own_server(settings) as (client, model):
        try:
            for chunk in client.stream(replies.request_fields(settings, model) | {"messages": messages}):
                reply.show(chunk)
        finally:
            _end_last_line(reply)
    reply.check_answered()
    if reply.was_cut:
        raise MlxserveError("The answer is not whole: it reached the token limit.")


def _piped_text() -> str:
    if not sys.stdin or sys.stdin.isatty():
        return ""
    raw = sys.stdin.buffer.read(MAX_BODY_BYTES + 1)
    if len(raw) > MAX_BODY_BYTES:
        raise MlxserveError(f"Standard input is over {MAX_BODY_BYTES >> 20} MB.")
    try:
        return decode_text(raw)
    except UnicodeDecodeError:
        raise MlxserveError("Standard input is not UTF-8 text.") from None


def _end_last_line(reply: replies.StreamedReply) -> None:
    answer, thought = reply.message["content"], reply.message["reasoning_content"]
    if (answer or thought) and not answer.endswith("\n"):
        click.echo(err=not answer)
