"""A message's content, flattened to text."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BeforeValidator

from mlxserve.api.schemas.body import Body, Items
from mlxserve.api.schemas.files import UnreadableFile, file_text
from mlxserve.core.request import Role
from mlxserve.errors import RequestError

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_REASONING_TYPES = ("thinking", "reasoning", "redacted_thinking")
_FILE_TYPES = ("file", "input_file")


class _File(Body):
    filename: str = ""
    file_data: str | None = None


class Part(_File):
    type: str = "text"
    text: str = ""
    refusal: str = ""
    thinking: str = ""
    file: _File | None = None
    """Chat nests the fields that Responses puts in the part."""


def as_parts(content: object) -> object:
    if isinstance(content, str):
        return [{"text": content}]
    if not isinstance(content, list):
        raise ValueError("Input should be a string or a list of content parts")
    return [_typed(part) for part in content]


def _typed(part: object) -> object:
    if isinstance(part, dict) and not part.get("type") and "text" not in part:
        return part | {"type": next(iter(part), "text")}
    return {"text": part} if isinstance(part, str) else part


Content = Annotated[Items[Part], BeforeValidator(as_parts)]


def flatten(parts: Sequence[Part], param: str, *, newest: bool = False) -> str:
    """The model reads only text. Anything else is refused if it is the question, and noted otherwise."""
    texts = []
    for part in parts:
        if part.type in _TEXT_TYPES:
            texts.append(part.text or part.refusal)
        elif part.type in _FILE_TYPES:
            texts += _file_texts(part.file or part, param, newest=newest)
        elif part.type not in _REASONING_TYPES:
            texts.append(_omitted(part.type, param, newest=newest))
    return "\n".join(filter(None, texts))


def image_refusal(param: str, code: str = "unsupported_content") -> RequestError:
    # Claude Code drops the image when it finds these first words. After any others it resends it for ever.
    message = f"Could not process image in {param}: this server reads only text. Remove it."
    return RequestError(message, param=param, code=code)


def _file_texts(file: _File, param: str, *, newest: bool) -> list[str]:
    try:
        return [file.filename, file_text(file.file_data)]
    except UnreadableFile as reason:
        is_image = (file.file_data or "").startswith("data:image/")
        if newest and not is_image:
            message = f"{param} holds a file that {reason}. Send its text instead."
            raise RequestError(message, param=param, code="unsupported_content") from None
        return [_omitted("image" if is_image else "file", param, newest=newest)]


def _omitted(kind: str, param: str, *, newest: bool) -> str:
    kind = "image" if "image" in kind else kind.removeprefix("input_")[:40]
    if not newest:
        return f"[{kind} omitted: this model reads only text]"
    if kind == "image":
        raise image_refusal(param)
    message = f"{param} holds {kind} content, and this server reads only text. Remove it."
    raise RequestError(message, param=param, code="unsupported_content")


def reasoning_in(parts: Sequence[Part]) -> str | None:
    thoughts = [part.thinking or part.text for part in parts if part.type in ("thinking", "reasoning")]
    return "\n\n".join(thoughts) if thoughts else None


def newest_user(roles: Sequence[str]) -> int | None:
    """The index of the user's question. Beside a tool result it is none: agents forward screenshots there."""
    last = next((index for index in reversed(range(len(roles))) if roles[index] == "user"), None)
    return None if last is None or "tool" in roles[max(0, last - 1) :] else last
