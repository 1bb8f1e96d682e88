"""Content as a list of parts, for templates that were written to take pictures."""

from typing import Any

from mlxserve.chat.probe.sentinels import ASK, FOLLOW_UP, QUESTION, Render
from mlxserve.chat.probe.template import forgiving
from mlxserve.core.pictures import MARK, MARK_START
from mlxserve.core.request import Json

_IMAGE = {"type": "image"}


def taking_parts(render: Render) -> Render:
    """Wrap `render` to pass content as a list of parts, if the template understands image parts.

    Such a template may put its own spacing around a picture, or accept nothing but parts. So each picture is
    passed as an image part followed by its mark as text, and the template's own placeholder is then removed.
    """
    attempt = forgiving(render)
    sample = attempt([{"role": "user", "content": [_text(QUESTION), _IMAGE, _text(FOLLOW_UP)]}])
    placeholder, found, _ = sample.partition(QUESTION)[2].partition(FOLLOW_UP)
    # If "type" shows, the template did not understand the parts and printed the list itself.
    if not found or not placeholder.strip() or "type" in placeholder:
        return render
    takes_strings = QUESTION in attempt([ASK])

    def in_parts(message: Json) -> Json:
        content = message.get("content")
        if not isinstance(content, str):
            return message
        # A tool's pictures stay as marks in its text: Gemma 4's template would move parts after the result.
        if message["role"] == "user" and MARK_START in content:
            return message | {"content": _parts(content)}
        return message if takes_strings else message | {"content": [_text(content)]}

    def render_in_parts(messages: list[Json], **variables: Any) -> str:
        return render(list(map(in_parts, messages)), **variables).replace(
            placeholder + MARK_START, MARK_START
        )

    return render_in_parts


def _parts(content: str) -> list[Json]:
    parts: list[Json] = []
    for piece in filter(None, MARK.split(content)):
        parts += [_IMAGE, _text(piece)] if MARK.fullmatch(piece) else [_text(piece)]
    return parts


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
