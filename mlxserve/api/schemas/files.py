"""A file that a request carries, as text."""

import base64
import codecs
from urllib.parse import unquote_to_bytes

_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_LONGEST_PERCENT_ENCODING = 256 * 2**10  # decoding it takes up to 80 times its size


class UnreadableFile(Exception):
    """Its message completes "a file that"."""


class PdfFile(UnreadableFile):
    pass


def file_text(data: str | None) -> str:
    """`data` is base64 or a data URL. The bytes decide, since clients label any file a PDF."""
    if data is None:
        raise UnreadableFile("is only named, and this server fetches nothing")
    content = _bytes_of(data)
    if content.startswith(b"%PDF-"):
        raise PdfFile("is a PDF, and this server reads only text")
    try:
        text = content.decode("utf-16" if content.startswith(_UTF16_MARKS) else "utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise UnreadableFile("is not text in UTF-8 or UTF-16")
    return text


def _bytes_of(data: str) -> bytes:
    if data.startswith("data:"):
        head, comma, data = data.partition(",")
        if not head.lower().endswith(";base64"):
            if not comma or len(data) > _LONGEST_PERCENT_ENCODING:
                raise UnreadableFile(
                    "is not in base64, as one of over 256 KB must be" if comma else "has no data"
                )
            return unquote_to_bytes(data)
    data = data.replace("\n", "").replace("\r", "")
    try:
        return base64.b64decode(data + "=" * (-len(data) % 4), validate=True)
    except ValueError:
        raise UnreadableFile("is not valid base64") from None
