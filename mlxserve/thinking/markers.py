"""Finding delimiters in a stream of tokens, however they are split."""

from collections.abc import Sequence
from dataclasses import dataclass

from mlxserve.models.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class Marker:
    text: bytes
    tokens: tuple[int, ...]
    atomic: bool
    """The marker is one control token, so the same letters spelled out are only a quotation."""

    @classmethod
    def of(cls, text: str, vocabulary: Vocabulary) -> "Marker":
        tokens = tuple(vocabulary.encode_within(text))
        return cls(text.encode(), tokens, len(tokens) == 1 and tokens[0] in vocabulary.added)


class MarkerScanner:
    """Passes bytes on, holding back only those that may yet become a marker."""

    def __init__(self) -> None:
        self.held = b""

    def scan(
        self, token: int | None, piece: bytes, markers: Sequence[Marker], *, anchored: bool = False
    ) -> tuple[bytes, Marker | None, bytes]:
        """The text before the first marker, the marker, and the rest. `anchored` looks only at the start."""
        text, self.held = self.held + piece, b""
        first: Marker | None = None
        start = len(text)
        for marker in markers:
            if marker.atomic:
                position = len(text) - len(piece) if token == marker.tokens[0] else -1
            else:
                position = text.find(marker.text)
            if 0 <= position < start and not (anchored and position):
                first, start = marker, position
        if first:
            return text[:start], first, text[start + len(first.text) :]
        for marker in markers:
            if not marker.atomic:
                starts = [0] if anchored else range(max(0, len(text) - len(marker.text) + 1), start)
                start = next((i for i in starts if marker.text.startswith(text[i:])), start)
        self.held = text[start:]
        return text[:start], None, b""

    def release(self) -> bytes:
        held, self.held = self.held, b""
        return held


def missing_bytes(text: bytes) -> int:
    """How many more bytes the last UTF-8 character needs."""
    for behind, byte in enumerate(reversed(text[-3:]), 1):
        if byte < 0x80 or byte > 0xF4:
            return 0
        if byte >= 0xC0:
            return max(0, (2 if byte < 0xE0 else 3 if byte < 0xF0 else 4) - behind)
    return 0
