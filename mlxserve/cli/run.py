"""`mlxserve run`."""

import base64
import json
import shlex
import sys
from pathlib import Path

import click

from mlxserve.cli import replies
from mlxserve.cli.connection import names_a_model, running_or_own_server, typed_model
from mlxserve.cli.options import current_settings, with_settings
from mlxserve.core.inline_data import is_pdf
from mlxserve.core.limits import MAX_BODY_BYTES, MAX_PICTURES
from mlxserve.core.pictures import FORMAT_NAMES, picture_format
from mlxserve.core.request import Json
from mlxserve.errors import MlxserveError
from mlxserve.system.host import decode_text

_ROOM_FOR_FILES = MAX_BODY_BYTES * 3 // 4  # base64 adds a third


@with_settings("image_tokens", *replies.FLAGS)
@click.command(short_help="Answer one question, from the command line or a pipe.")
@click.argument("prompt", metavar="[MODEL] [PROMPT]...", nargs=-1)
@click.option(
    "--image",
    "images",
    multiple=True,
    type=click.Path(readable=False),
    metavar="FILE",
    help=f"A {FORMAT_NAMES} picture to ask about. Repeat it for more.",
)
@click.option(
    "--file",
    "files",
    multiple=True,
    type=click.Path(readable=False),
    metavar="FILE",
    help="A PDF or a text file to ask about. Repeat it for more.",
)
@replies.system_option
def run(
    prompt: tuple[str, ...], images: tuple[str, ...], files: tuple[str, ...], system: str, **_flags: object
) -> None:
    """Answer one question. The pictures, files, PROMPT and all of standard input are sent as one message.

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
    elif not typed and len(prompt) == 2 and " " in prompt[1] and " " not in prompt[0]:  # as in MODEL "PROMPT"
        click.echo(f"{prompt[0]} names no model, so it begins a prompt for the default model.", err=True)
    piped = _piped()
    piped_text = "" if is_pdf(piped) else _as_text(piped)
    text = "\n\n".join(part for part in (" ".join(prompt), piped_text) if part.strip())
    attached = _attachments(images, files, piped, len(json.dumps(text)))
    if not text and not attached:
        chat = shlex.join(["mlxserve", "chat", *(["--model", typed] if typed else [])])
        raise click.UsageError(f"Give a PROMPT, or pipe some text in. For a conversation, run: {chat}")
    text_parts = [{"type": "text", "text": text}] if text else []
    content = [*attached, *text_parts] if attached else text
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


def _attachments(images: tuple[str, ...], files: tuple[str, ...], piped: bytes, size: int) -> list[Json]:
    """`size` is what the text takes of the request's body."""
    if len(images) > MAX_PICTURES:
        raise MlxserveError(f"There are {len(images)} pictures; the limit is {MAX_PICTURES}.")

    def data_url(name: str, data: bytes, media_type: str = "application/octet-stream") -> str:
        nonlocal size
        url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
        if (size := size + len(url)) > MAX_BODY_BYTES:
            raise MlxserveError(
                f"{name} is too large: a request has room for {_ROOM_FOR_FILES >> 20} MB of files."
            )
        return url

    parts: list[Json] = []
    for path in images:
        if not (kind := picture_format(data := _read(path))):
            advice = " For a PDF, use --file." if is_pdf(data) else ""
            raise MlxserveError(f"{path} is not a {FORMAT_NAMES} picture.{advice}")
        parts.append({"type": "image_url", "image_url": {"url": data_url(path, data, f"image/{kind}")}})
    for path in files:
        file = {"filename": click.format_filename(path, True), "file_data": data_url(path, _read(path))}
        parts.append({"type": "file", "file": file})
    if is_pdf(piped):
        parts.append({"type": "file", "file": {"file_data": data_url("Standard input", piped)}})
    return parts


def _read(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(_ROOM_FOR_FILES + 1)
    except OSError as error:
        raise MlxserveError(f"Cannot read {path}: {error.strerror}.") from None


def _piped() -> bytes:
    if not sys.stdin or sys.stdin.isatty():
        return b""
    raw = sys.stdin.buffer.read(MAX_BODY_BYTES + 1)
    if len(raw) > MAX_BODY_BYTES:
        raise MlxserveError(f"Standard input is over {MAX_BODY_BYTES >> 20} MB.")
    return raw


def _as_text(raw: bytes) -> str:
    try:
        return decode_text(raw)
    except UnicodeDecodeError:
        raise MlxserveError("Standard input is not UTF-8 text.") from None


def _end_last_line(reply: replies.StreamedReply) -> None:
    answer, thought = reply.message["content"], reply.message["reasoning_content"]
    if (answer or thought) and not answer.endswith("\n"):
        click.echo(err=not answer)
