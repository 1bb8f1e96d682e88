"""A message's content, flattened to text."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from mlxserve.api.schemas.body import Body, Items
from mlxserve.api.schemas.files import PdfFile, UnreadableFile, file_text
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


class Part(Body):
    type: str = "text"
    text: str = ""
    refusal: str = ""
    thinking: str = ""
    filename: Any = None
    file_data: Any = None
    file: Any = None
    """Chat nests the fields that Responses puts in the part. Other parts may use these names freely."""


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
            texts += _file_texts(part, param, newest=newest)
        elif part.type not in _REASONING_TYPES:
            texts.append(_omitted(part.type, param, newest=newest))
    return "\n".join(filter(None, texts))


def image_refusal(param: str, code: str = "unsupported_content") -> RequestError:
    # Claude Code drops the image when it finds these first words. After any others it resends it for ever.
    message = f"Could not process image in {param}: this server reads only text. Remove it."
    return RequestError(message, param=param, code=code)


def joined_around_calls(first: str, second: str) -> str:
    """Our own reply's text has white space of its own where a call interrupts it."""
    is_spaced = not first or not second or first[-1].isspace() or second[0].isspace()
    return first + second if is_spaced else f"{first}\n{second}"


def _file_texts(part: Part, param: str, *, newest: bool) -> list[str]:
    fields = part.file if isinstance(part.file, dict) else vars(part)
    name, data = (
        value if isinstance(value := fields.get(key), str) else None for key in ("filename", "file_data")
    )
    try:
        return [name or "", file_text(data)]
    except UnreadableFile as reason:
        is_image = (data or "").startswith("data:image/")
        if newest and not is_image:
            # As with an image, Claude Code drops a PDF only after these words.
            lead = "The PDF specified was not valid: " if isinstance(reason, PdfFile) else ""
            message = f"{lead}{param} holds a file that {reason}. Send its text instead."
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
