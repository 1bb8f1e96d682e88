"""Bytes that a request carries as base64 or a data URL."""

import base64
from urllib.parse import unquote_to_bytes

_LONGEST_PERCENT_ENCODING = 256 * 2**10  # decoding it takes up to 80 times its size
_TO_PLAIN_BASE64 = str.maketrans("-_", "+/", " \t\r\n")


class UnreadableFile(Exception):
    """Its message completes "a file that"."""


def bytes_of(data: str) -> bytes:
    if data.startswith("data:"):
        head, comma, data = data.partition(",")
        if not head.lower().endswith(";base64"):
            if not comma or len(data) > _LONGEST_PERCENT_ENCODING:
                raise UnreadableFile(
                    "is not in base64, as one of over 256 KB must be" if comma else "has no data"
                )
            return unquote_to_bytes(data)
    data = data.translate(_TO_PLAIN_BASE64)
    try:
        return base64.b64decode(data + "=" * (-len(data) % 4), validate=True)
    except ValueError:
        raise UnreadableFile("is not valid base64") from None
