"""The parts into which a reply's bytes are sorted."""

from enum import Enum, auto


class Channel(Enum):
    MARKUP = auto()
    """Delimiters, and the white space before a block or an answer."""
    REASONING = auto()
    ANSWER = auto()
    CALL_NAME = auto()
    CALL = auto()
    """A call's arguments, as JSON."""
    CALL_END = auto()
    """The end of one call, or of several that share their delimiters."""


Piece = tuple[Channel, bytes]
Unrouted = tuple[int | None, bytes]
"""A token and its bytes. The token is None where these are only some of its bytes."""
