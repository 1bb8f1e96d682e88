"""A picture on its way from a message to a model.

In a message's text it is a mark that holds its digest. So it keeps its place however messages are joined,
sorted and rendered, and two conversations that differ in a picture differ in their text.
"""

import hashlib
import re
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property

from mlxserve.core.inline_data import INVALID_PDF
from mlxserve.errors import RequestError

MARK_START, _MARK_END = "\ufdd1", "\ufdd2"  # noncharacters, which Unicode sets aside for a program's own use
MARK = re.compile(f"({MARK_START}[0-9a-f]{{32}}{_MARK_END})")

TEXT_ONLY_NOTE = "[image omitted: this model reads only text]"
# A URL or a file name has a dot or a colon, and base64 has neither.
_ADDRESS = re.compile(r"(?!data:).{0,4096}?[.:]")

FORMAT_NAMES = "PNG, JPEG, WebP, GIF, HEIC, AVIF, TIFF or BMP"
# The first bytes of each format, in a group that is named after its media type.
_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<webp>RIFF....WEBP)|(?P<gif>GIF8)|(?P<avif>....ftypavi[fs])"
    rb"|(?P<heic>....ftyp(?:he[iv][cxms]|m[is]f1))|(?P<tiff>II[*+]\0|MM\0[*+])|(?P<bmp>BM.{13}\0\0\0)",
    re.DOTALL,
)


def picture_format(content: bytes) -> str | None:
    return match.lastgroup if (match := _SIGNATURE.match(content)) else None


@dataclass(frozen=True)
class Picture:
    data: str = field(repr=False)
    """As the client sent it: base64, a data URL, or an address that will never be followed."""
    param: str = field(compare=False)
    """The field of the request that holds it."""
    place: str = field(compare=False)
    """The picture's exact position, such as `messages[0].content[1]`, for error messages."""
    is_asked_about: bool = field(default=False, compare=False)
    """Whether the picture is part of the newest turn.

    If the model cannot see such a picture, the request is refused. Any other is replaced by a short note.
    """
    page: int | None = field(default=None, compare=False)
    """Its number, if it is a scanned page of a PDF."""

    @property
    def is_inline(self) -> bool:
        return bool(self.data) and not _ADDRESS.match(self.data)

    @cached_property
    def mark(self) -> str:
        content = self.data.partition(",")[2] if self.data.startswith("data:") else self.data
        return MARK_START + hashlib.sha256(content.encode()).hexdigest()[:32] + _MARK_END

    def error(self, reason: str, code: str = "unsupported_content") -> RequestError:
        if self.page:
            message = f"{INVALID_PDF}page {self.page} of {self.place} is a scan or a picture, and {reason}"
            return RequestError(message, param=self.param, code=code)
        # Claude Code removes a picture from its history only if the error begins with these words. After any
        # other error it sends the picture again with every request.
        return RequestError(f"Could not process image in {self.place}: {reason}", param=self.param, code=code)


@dataclass(frozen=True)
class PictureLayout:
    """What stands for a picture in one model's prompt. It follows from the picture's size alone."""

    opening: tuple[int, ...]
    tokens: tuple[int, ...]
    """The model's image token wherever a feature of the picture goes. Other tokens may lie between."""
    closing: tuple[int, ...]
    grid: tuple[int, int]
    """Its rows and columns: of tokens, or of tiles in a family that cuts pictures up."""
    num_patches: int
    """The number of patches in one forward pass of the vision tower."""
    is_indivisible: bool = False
    """Its tokens attend to each other both ways, so one pass must hold them all."""


@dataclass(frozen=True)
class PlacedPicture:
    picture: Picture
    layout: PictureLayout
    keys: tuple[int, ...] = field(repr=False)
    """What the prompt cache takes in place of `layout.tokens`, which every picture of a size shares."""
    start: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.keys)


def with_notes(text: str, unseen: Container[str], note: str = TEXT_ONLY_NOTE) -> str:
    """Replace each of the `unseen` marks with `note`, on a line of its own."""
    lines: list[list[str]] = [[]]
    for piece in MARK.split(text):
        if piece in unseen:
            lines += [[note], []]
        else:
            lines[-1].append(piece)
    joined_lines = ("".join(pieces) for pieces in lines)
    return "\n".join(line for line in joined_lines if line)
