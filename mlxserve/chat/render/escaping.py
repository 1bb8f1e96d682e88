"""Keeps control tokens that are spelled in a message from acting as control tokens.

A mark is put inside each spelling before the template runs, and taken out again by `encode`.
"""

import itertools
import re
from collections.abc import Iterable
from typing import Any

from mlxserve.models.vocabulary import Vocabulary, any_of

_MARK = "\ufdd0"  # a noncharacter, which Unicode sets aside for a program's own use
_MARK_AS_CODE = "\\ufdd0"
_PRINTED_MARK = re.compile(r"(?<!\\)\\++ufdd0")
_ONE_MARK_OR_TWO = re.compile(f"{_MARK}({_MARK}?)")


def restore_marks(rendering: str) -> str:
    """A template that prints a value as Python does, or as ASCII JSON, writes each mark as its code."""
    return _PRINTED_MARK.sub(_MARK, rendering) if _MARK_AS_CODE in rendering else rendering


def unescape(text: str) -> str:
    """Two marks stand for one that the message itself had."""
    return _ONE_MARK_OR_TWO.sub(r"\1", text)


class Escaper:
    def __init__(self, vocabulary: Vocabulary, template_source: str, delimiters: Iterable[str]) -> None:
        self._vocabulary = vocabulary
        # The mark goes between two characters, so a delimiter of one character cannot be escaped.
        delimiters = {delimiter for delimiter in delimiters if len(delimiter) > 1}
        added = [token for token in vocabulary.added.values() if len(token.content.strip()) > 1]
        special = {token.content for token in added if token.special}
        # Added tokens include plain text such as <table>. A control token is one that is special, or that the
        # template or a delimiter uses.
        controls = [
            token
            for token in added
            if token.special
            or token.content in template_source
            or any(token.content in d for d in delimiters)
        ]
        self._special = any_of(special)
        self._reserved = any_of({token.content for token in controls} | delimiters)
        self._control = any_of(token.content for token in controls)
        self._boundary = any_of(token.content for token in controls if not token.lstrip)

    def escape(self, text: str, *, allow_markup: bool = False) -> str:
        """`allow_markup` lets instructions name tags such as <think>; special tokens never pass."""
        pattern = self._special if allow_markup else self._reserved
        # The message's own marks, and their codes, must not be taken for ours.
        text = text.replace(_MARK, 2 * _MARK).replace(_MARK_AS_CODE, f"\\u{_MARK}fdd0")
        # One pass is not enough, since the spelling of one token can lie inside that of another.
        while (escaped := pattern.sub(lambda match: match[0][0] + _MARK + match[0][1:], text)) != text:
            text = escaped
        return text

    def escape_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.escape(key): self.escape_json(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(self.escape_json, value))
        return self.escape(value) if isinstance(value, str) else value

    def encode(self, text: str, known: dict[str, list[int]] | None = None) -> list[int]:
        """`known` caches the tokens of each stretch between control tokens, which speeds up similar texts."""
        known = {} if known is None else known
        starts = [0, *(match.start() for match in self._boundary.finditer(text)), len(text)]
        tokens: list[int] = []
        for start, end in itertools.pairwise(starts):
            stretch = text[start:end]
            if stretch not in known:
                known[stretch] = self._encode_stretch(stretch)
            tokens += known[stretch]
        return tokens

    def _encode_stretch(self, stretch: str) -> list[int]:
        if _MARK not in stretch:
            return self._vocabulary.encode(stretch)
        tokens: list[int] = []
        start = 0
        for control in self._control.finditer(stretch):
            tokens += self._encode_plain(stretch[start : control.start()])
            tokens += self._vocabulary.encode_within(control[0])
            start = control.end()
        return tokens + self._encode_plain(stretch[start:])

    def _encode_plain(self, text: str) -> list[int]:
        return self._vocabulary.encode_within(unescape(text), controls=False)
