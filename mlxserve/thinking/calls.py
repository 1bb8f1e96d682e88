"""What the state machine needs of a reader of tool calls. `output/tools/` has the reader."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from mlxserve.thinking.pieces import Piece, Unrouted


class CallReading(Protocol):
    is_done: bool
    length: int
    """Once it is done, how many of the bytes that it was fed were calls."""

    @property
    def position(self) -> int:
        """How many bytes it has read."""

    def feed(self, text: bytes) -> list[Piece]: ...
    def finish(self, *, is_cut: bool = False) -> list[Piece]: ...


class CallSyntax(Protocol):
    @property
    def start(self) -> str: ...
    @property
    def inline_starts(self) -> Sequence[str]:
        """A call that lacks `start` may begin like this, anywhere in an answer."""

    @property
    def answer_starts(self) -> Sequence[str]:
        """A call that lacks `start` may also begin like this, if it is the whole answer."""

    def reader(self, *, in_thought: bool = False) -> CallReading: ...


@dataclass
class OpenCall:
    reader: CallReading
    opener: bytes
    tokens: list[Unrouted] = field(default_factory=list)
    """All that came after the opener. What turns out to be no call is routed again."""

    @property
    def text(self) -> bytes:
        return self.opener + b"".join(piece for _, piece in self.tokens)

    def tokens_after(self, length: int) -> list[Unrouted]:
        """The tokens after the first `length` bytes of `text`, with the rest of one that is cut in two."""
        left, position = [], len(self.opener)
        for token, piece in self.tokens:
            if position >= length:
                left.append((token, piece))
            elif position + len(piece) > length:
                left.append((None, piece[length - position :]))
            position += len(piece)
        return left
