"""`mlxserve run`."""

import base64
import json
import re
import shlex
import sys
from pathlib import Path

import click

from mlxserve.cli import replies
from mlxserve.cli.connection import names_a_model, running_or_own_server, typed_model
from mlxserve.cli.options import current_settings, with_settings
from mlxserve.core.limits import MAX_BODY_BYTES, MAX_PICTURES
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError
from mlxserve.system.host import decode_text

# The first bytes of each format, in a group that is named after its media type.
_PICTURE = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<webp>RIFF....WEBP)|(?P<gif>GIF8)", re.DOTALL
)
_PICTURE_BYTES = MAX_BODY_BYTES * 3 // 4  # base64 adds a third


@with_settings("image_tokens", *replies.FLAGS)
@click.command(short_help="Answer one question, from the command line or a pipe.")
@click.argument("prompt", metavar="[MODEL] [PROMPT]...", nargs=-1)
@click.option(
    "--image",
    "images",
    multiple=True,
    type=click.Path(readable=False),
    metavar="FILE",
    help="A PNG, JPEG, WebP or GIF picture to ask about. Repeat it for more.",
)
@replies.system_option
def run(prompt: tuple[str, ...], images: tuple[str, ...], system: str, **_flags: object) -> None:
    """Answer one question. The pictures, PROMPT and all of standard input are sent as one message.

    If the first word names a model or a preset, that answers.
    The answer goes to standard output, and the thinking to standard error.

    \b
    Example:
      git diff | mlxserve run "Write a commit message."
    """
    settings, typed = current_settings(), typed_model()
    if prompt and not typed and names_a_model(prompt[0], settings):
        typed, prompt = prompt[0], prompt[1:]
        click.secho(f"{typed} is taken as the model.", dim=True, err=True)
    text = "\n\n".join(part for part in (" ".join(prompt), _piped_text()) if part.strip())
    if not text and not images:
        chat = shlex.join(["mlxserve", "chat", *(["--model", typed] if typed else [])])
        raise click.UsageError(f"Give a PROMPT, or pipe some text in. For a conversation, run: {chat}")
    content = _with_pictures(images, text) if images else text
    messages = replies.with_system(system, [{"role": "user", "content": content}])
    reply = replies.StreamedReply(thoughts_to=sys.stderr, answer_to=sys.stdout)
    with running_or_own_server(settings, typed) as (client, model):
        try:
            for chunk in client.stream(replies.request_fields(settings, model) | {"messages": messages}):
                reply.show(chunk)
        finally:
            _end_last_line(reply)
    reply.check_answered()
    if reply.was_cut:
        raise MlxserveError("The answer is not whole: it reached the token limit.")


def _with_pictures(paths: tuple[str, ...], text: str) -> list[Json]:
    if len(paths) > MAX_PICTURES:
        raise MlxserveError(f"There are {len(paths)} pictures; the limit is {MAX_PICTURES}.")
    parts: list[Json] = []
    size = len(json.dumps(text))
    for path in paths:
        url = _data_url(path)
        size += len(url)
        if size > MAX_BODY_BYTES:
            raise MlxserveError(
                f"{path} is too large: a request has room for {_PICTURE_BYTES >> 20} MB of pictures."
            )
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return [*parts, {"type": "text", "text": text}] if text else parts


def _data_url(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            data = file.read(_PICTURE_BYTES + 1)
    except OSError as error:
        raise MlxserveError(f"Cannot read {path}: {error.strerror}.") from None
    if not (kind := _PICTURE.match(data)):
        raise MlxserveError(f"{path} is not a PNG, JPEG, WebP or GIF picture.")
    return f"data:image/{kind.lastgroup};base64,{base64.b64encode(data).decode()}"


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
