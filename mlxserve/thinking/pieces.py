"""The parts into which a reply's bytes are sorted."""

from enum import Enum, auto


class Channel(Enum):
    MARKUP = auto()
    """Delimiters, and the white space before a block or an answer."""
    REASONING = auto()
    ANSWER = auto()
    CALL_NAME = auto()
    CALL = auto()
    """Its arguments, as JSON."""
    CALL_END = auto()
    """After one call, or several that share their delimiters."""


Piece = tuple[Channel, bytes]
Unrouted = tuple[int | None, bytes]
"""A token, or with None only some of its bytes."""
