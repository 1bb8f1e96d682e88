"""The parts into which a reply's bytes are sorted. Markup, reasoning and answer hold each byte once."""

from enum import Enum, auto


class Channel(Enum):
    MARKUP = auto()
    """Delimiters, the white space that sets them apart, and calls as they were written."""
    REASONING = auto()
    ANSWER = auto()
    BREAK = auto()
    """The thought or the answer goes on in a new message, and so in a new paragraph. It has no bytes."""
    CALL_NAME = auto()
    CALL = auto()
    """A call's arguments, as JSON."""
    CALL_END = auto()
    """The end of one call, or of several that share their delimiters."""


Piece = tuple[Channel, bytes]
Unrouted = tuple[int | None, bytes]
"""A token and its bytes. The token is None where these are only some of its bytes."""
