"""A message's content, flattened to text with a mark for each picture."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator

from mlxserve.api.schemas.body import Body, Items
from mlxserve.api.schemas.files import PdfFile, file_text
from mlxserve.core.inline_data import UnreadableFile
from mlxserve.core.pictures import Picture, with_notes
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
    image_url: Any = None
    source: Any = None

    @property
    def file_fields(self) -> tuple[str, str | None]:
        """Its name and data."""
        fields = self.file if isinstance(self.file, dict) else vars(self)
        name, data = (
            value if isinstance(value := fields.get(key), str) else None for key in ("filename", "file_data")
        )
        return name or "", data

    @property
    def picture_data(self) -> str | None:
        """None if it is no picture, and empty if it only names one."""
        if self.type in _FILE_TYPES:
            _, data = self.file_fields
            return data if data and data.startswith("data:image/") else None
        if "image" not in self.type:
            return None
        given = self.image_url or self.source
        data = given.get("url") or given.get("data") if isinstance(given, dict) else given
        return data if isinstance(data, str) else ""


@dataclass(frozen=True)
class Flattened:
    text: str = ""
    pictures: tuple[Picture, ...] = ()

    @property
    def text_with_notes(self) -> str:
        """For where no picture can go."""
        return with_notes(self.text, {picture.mark for picture in self.pictures})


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


def flatten(
    parts: Sequence[Part | Flattened], param: str, *, newest: bool = False, place: str = ""
) -> Flattened:
    """`place` names the list of parts, where `param` does not."""
    return joined(flatten_part(part, param, f"{place or param}[{i}]", newest) for i, part in enumerate(parts))


def flatten_part(part: Part | Flattened, param: str, place: str, newest: bool) -> Flattened:
    """What is neither text nor a picture is refused if it is in the newest question, and noted otherwise."""
    if isinstance(part, Flattened):
        return part
    if part.type in _TEXT_TYPES:
        return Flattened(part.text or part.refusal)
    if (data := part.picture_data) is not None:
        return _as_content(Picture(data, param, place, newest))
    if part.type in _FILE_TYPES:
        return joined(map(Flattened, _file_texts(part, param, newest=newest)))
    return Flattened("" if part.type in _REASONING_TYPES else _omitted(part.type, param, newest=newest))


def listed_pictures(images: Sequence[Any], param: str, place: str, *, newest: bool) -> list[Flattened]:
    """Ollama's, which come apart from the text and go before it."""
    return [
        _as_content(Picture(data if isinstance(data, str) else "", param, f"{place}[{index}]", newest))
        for index, data in enumerate(images)
    ]


def _as_content(picture: Picture) -> Flattened:
    return Flattened(picture.mark, (picture,))


def joined(given: Iterable[Flattened]) -> Flattened:
    """Two texts have a line break between them. A picture has markers of its own, and needs none."""
    pieces = [piece for piece in given if piece.text]
    texts = [piece.text for piece in pieces[:1]]
    for before, piece in itertools.pairwise(pieces):
        touches_picture = (before.pictures and before.text.endswith(before.pictures[-1].mark)) or (
            piece.pictures and piece.text.startswith(piece.pictures[0].mark)
        )
        texts += [piece.text] if touches_picture else ["\n", piece.text]
    return Flattened("".join(texts), tuple(picture for piece in pieces for picture in piece.pictures))


def joined_around_calls(first: str, second: str) -> str:
    """Our own reply's text has white space of its own where a call interrupts it."""
    is_spaced = not first or not second or first[-1].isspace() or second[0].isspace()
    return first + second if is_spaced else f"{first}\n{second}"


def _file_texts(part: Part, param: str, *, newest: bool) -> list[str]:
    name, data = part.file_fields
    try:
        return [name, file_text(data)]
    except UnreadableFile as reason:
        if newest:
            # As with a picture, Claude Code drops a PDF only after these words.
            lead = "The PDF specified was not valid: " if isinstance(reason, PdfFile) else ""
            message = f"{lead}{param} holds a file that {reason}. Send its text instead."
            raise RequestError(message, param=param, code="unsupported_content") from None
        return [_omitted("file", param, newest=False)]


def _omitted(kind: str, param: str, *, newest: bool) -> str:
    kind = kind.removeprefix("input_")[:40]
    if not newest:
        return f"[{kind} omitted: this model reads only text]"
    message = f"{param} holds {kind} content, which this server cannot read. Remove it."
    raise RequestError(message, param=param, code="unsupported_content")


def reasoning_in(parts: Sequence[Part]) -> str | None:
    thoughts = [part.thinking or part.text for part in parts if part.type in ("thinking", "reasoning")]
    return "\n\n".join(thoughts) if thoughts else None


def newest_user(roles: Sequence[str]) -> int | None:
    """The index of the user's question. Beside a tool result it is none: agents forward screenshots there."""
    last = next((index for index in reversed(range(len(roles))) if roles[index] == "user"), None)
    return None if last is None or "tool" in roles[max(0, last - 1) :] else last
