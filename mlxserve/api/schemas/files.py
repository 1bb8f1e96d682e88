"""A file that a request carries, as text."""

import codecs

from mlxserve.core.inline_data import UnreadableFile, bytes_of

_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class PdfFile(UnreadableFile):
    pass


def file_text(data: str | None) -> str:
    """`data` is base64 or a data URL. The bytes decide, since clients label any file a PDF."""
    if data is None:
        raise UnreadableFile("is only named, and this server fetches nothing")
    content = bytes_of(data)
    if content.startswith(b"%PDF-"):
        raise PdfFile("is a PDF, which this server cannot read")
    try:
        text = content.decode("utf-16" if content.startswith(_UTF16_MARKS) else "utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise UnreadableFile("is not text in UTF-8 or UTF-16")
    return text
