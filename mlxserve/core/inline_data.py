"""Bytes that a request carries as base64 or a data URL."""

import base64
import re
from urllib.parse import unquote_to_bytes

# Decoding percent-encoded data takes up to 80 times its size in memory.
_LONGEST_PERCENT_ENCODING = 256 * 2**10
_TO_PLAIN_BASE64 = str.maketrans("-_", "+/", " \t\r\n")
_PDF = re.compile(rb"(\xef\xbb\xbf)?\s{0,1000}%PDF-")

# Claude Code removes a PDF from its history only if the error begins with these words.
INVALID_PDF = "The PDF specified was not valid: "


class UnreadableFile(Exception):
    """The message is a phrase that completes "The request holds a file that ..."."""


def is_pdf(content: bytes) -> bool:
    return bool(_PDF.match(content))


def bytes_of(data: str) -> bytes:
    if not data.startswith("data:"):
        return _from_base64(data)
    header, comma, payload = data.partition(",")
    if header.lower().endswith(";base64"):
        return _from_base64(payload)
    if not comma:
        raise UnreadableFile("has no data")
    if len(payload) > _LONGEST_PERCENT_ENCODING:
        raise UnreadableFile("is not in base64, as one of over 256 KB must be")
    return unquote_to_bytes(payload)


def _from_base64(data: str) -> bytes:
    """Also accepts the URL-safe alphabet, white space and missing padding."""
    data = data.translate(_TO_PLAIN_BASE64)
    try:
        return base64.b64decode(data + "=" * (-len(data) % 4), validate=True)
    except ValueError:
        raise UnreadableFile("is not valid base64") from None
