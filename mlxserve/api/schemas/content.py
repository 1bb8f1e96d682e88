"""A message's content, flattened to text with a mark for each picture."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator

from mlxserve.api.schemas.body import Body, Items
from mlxserve.api.schemas.files import file_contents
from mlxserve.api.schemas.pdfs import UnreadablePdf
from mlxserve.core.inline_data import INVALID_PDF, UnreadableFile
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
    """Chat completions nest `filename` and `file_data` in this, and Responses has them in the part itself.

    All three accept any type, because other kinds of part may use the same names for something else.
    """
    image_url: Any = None
    source: Any = None
    data: Any = None
    """Where MCP has a picture's base64."""

    @property
    def file_fields(self) -> tuple[str, str | None]:
        """The file's name and data."""
        fields = self.file if isinstance(self.file, dict) else vars(self)
        name, data = fields.get("filename"), fields.get("file_data")
        return (name if isinstance(name, str) else ""), (data if isinstance(data, str) else None)

    @property
    def picture_data(self) -> str | None:
        """The picture's data or URL. It is None if the part is not a picture, and empty if it has neither."""
        if "image" not in self.type:
            return None
        given = self.image_url or self.source or self.data
        data = (given.get("url") or given.get("data")) if isinstance(given, dict) else given
        return data if isinstance(data, str) else ""


@dataclass(frozen=True)
class Flattened:
    text: str = ""
    pictures: tuple[Picture, ...] = ()

    @property
    def starts_with_picture(self) -> bool:
        return bool(self.pictures) and self.text.startswith(self.pictures[0].mark)

    @property
    def ends_with_picture(self) -> bool:
        return bool(self.pictures) and self.text.endswith(self.pictures[-1].mark)

    @property
    def text_with_notes(self) -> str:
        """The text with a note in place of each picture, for places that cannot hold pictures."""
        return with_notes(self.text, {picture.mark for picture in self.pictures})


def as_parts(content: object) -> object:
    if isinstance(content, str):
        return [{"text": content}]
    if not isinstance(content, list):
        raise ValueError("Input should be a string or a list of content parts")
    return [_typed(part) for part in content]


def _typed(part: object) -> object:
    """A part with no type and no text, such as `{"image_url": ...}`, takes its first key as its type."""
    if isinstance(part, dict) and not part.get("type") and "text" not in part:
        return part | {"type": next(iter(part), "text")}
    return {"text": part} if isinstance(part, str) else part


Content = Annotated[Items[Part], BeforeValidator(as_parts)]


def flatten(
    parts: Sequence[Part | Flattened], param: str, *, newest: bool = False, place: str = ""
) -> Flattened:
    """`newest` says that this is in the newest turn.

    `place` is the path of the list, if it is not `param`.
    """
    return joined(flatten_part(part, param, f"{place or param}[{i}]", newest) for i, part in enumerate(parts))


def flatten_part(part: Part | Flattened, param: str, place: str, newest: bool) -> Flattened:
    """Content that cannot be read is refused in the newest turn, and replaced by a note elsewhere."""
    if isinstance(part, Flattened):
        return part
    if part.type in _TEXT_TYPES:
        return Flattened(part.text or part.refusal)
    if (data := part.picture_data) is not None:
        return _as_content(Picture(data, param, place, newest))
    if part.type in _FILE_TYPES:
        return _file(part, param, place, newest)
    return Flattened("" if part.type in _REASONING_TYPES else _omitted(part.type, param, newest=newest))


def listed_pictures(images: Sequence[Any], param: str, place: str, *, newest: bool) -> list[Flattened]:
    """The pictures of Ollama's `images` field, which is separate from the text. They go before the text."""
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
        touches_picture = before.ends_with_picture or piece.starts_with_picture
        texts += [piece.text] if touches_picture else ["\n", piece.text]
    return Flattened("".join(texts), tuple(picture for piece in pieces for picture in piece.pictures))


def joined_around_calls(first: str, second: str) -> str:
    """Join the texts before and after a tool call, with a line break unless they already have white space.

    A reply of ours has its own white space there, and must come back unchanged.
    """
    is_spaced = not first or not second or first[-1].isspace() or second[0].isspace()
    return first + second if is_spaced else f"{first}\n{second}"


def _file(part: Part, param: str, place: str, newest: bool) -> Flattened:
    name, data = part.file_fields
    try:
        contents = [name, *file_contents(data, param, place, newest)]
    except UnreadableFile as reason:
        is_pdf = isinstance(reason, UnreadablePdf)
        if newest:
            lead = INVALID_PDF if is_pdf else ""
            message = f"{lead}{param} holds a file that {reason}. Send its text instead."
            raise RequestError(message, param=param, code="unsupported_content") from None
        return Flattened(f"[file omitted: it {reason}]" if is_pdf else _omitted("file", param, newest=False))
    return joined(Flattened(each) if isinstance(each, str) else _as_content(each) for each in contents)


def _omitted(kind: str, param: str, *, newest: bool) -> str:
    kind = kind.removeprefix("input_")[:40]
    if not newest:
        return f"[{kind} omitted: this model reads only text]"
    message = f"{param} holds {kind} content, which this server cannot read. Remove it."
    raise RequestError(message, param=param, code="unsupported_content")


def reasoning_in(parts: Sequence[Part]) -> str | None:
    thoughts = [part.thinking or part.text for part in parts if part.type in ("thinking", "reasoning")]
    return "\n\n".join(thoughts) if thoughts else None


def newest_turn(roles: Sequence[str]) -> set[int]:
    """The indices of the messages since the assistant last spoke. A final message of its own is only begun.

    Tool results are left out. So is a last message that directly follows one, since agents forward a tool's
    screenshots there, and those must not get the request refused.
    """
    end = len(roles) - (bool(roles) and roles[-1] == "assistant")
    start = next((index + 1 for index in reversed(range(end)) if roles[index] == "assistant"), 0)
    forwarded = {end - 1} if end > 1 and roles[end - 2] == "tool" else set()
    return {index for index in range(start, end) if roles[index] != "tool"} - forwarded
