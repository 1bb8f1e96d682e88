"""A file that a request carries, as text."""

from mlxserve.core.inline_data import UnreadableFile, bytes_of
from mlxserve.system.host import decode_text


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
        text = decode_text(content)
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise UnreadableFile("is not text in UTF-8 or UTF-16")
    return text
