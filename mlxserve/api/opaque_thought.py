"""Encodes a thought for the fields that clients send back unread: `signature` and `encrypted_content`.

A client may not want to see a thought, or may not keep its text. The next prompt needs it all the same.
"""

import base64
import contextlib

_PREFIX = "mlxserve:"


def encode_thought(thought: str) -> str:
    return _PREFIX + base64.b64encode(thought.encode()).decode()


def decode_thought(opaque: str) -> str:
    """Returns an empty string for a value that another server wrote."""
    with contextlib.suppress(ValueError):
        if opaque.startswith(_PREFIX):
            return base64.b64decode(opaque.removeprefix(_PREFIX)).decode()
    return ""
