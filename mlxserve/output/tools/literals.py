"""Values as models spell them, in JSON, Python or Gemma's notation. Each comes out as JSON, piece by piece.

Numbers stay text throughout, so none is rounded.
"""

import codecs
import json
import re
from collections.abc import Callable

from mlxserve.output.tools.source import LONGEST_LABEL, Emit, Mismatch, Reading, Source

NUMBER = re.compile(rb"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?")
WORDS = {
    b"true": b"true", b"True": b"true", b"false": b"false", b"False": b"false",
    b"null": b"null", b"None": b"null",
}  # fmt: skip
_MAX_DEPTH = 100
_LONGEST_INDENT = 512
_IN_A_WORD = re.compile(rb"[\w.+-]")
_IN_A_KEYWORD = re.compile(rb"[^\s=,()\[\]'\"]")
_IN_A_BARE_KEY = re.compile(rb"[^:\n]")
_HEX_DIGIT = re.compile(rb"[0-9a-fA-F]")
_NEEDS_ESCAPE = re.compile(rb'["\\\x00-\x1f]')
_PYTHON_ESCAPES = {b"x": 2, b"U": 8, b"a": 0, b"v": 0, b"'": 0, b"\n": 0}  # each with its number of digits


def escaped(text: bytes) -> bytes:
    """The text as it is written inside a JSON string."""
    return _NEEDS_ESCAPE.sub(lambda found: json.dumps(found[0].decode())[1:-1].encode(), text)


def quoted(text: bytes) -> bytes:
    return b'"' + escaped(text) + b'"'


def whole_value(text: bytes) -> bytes | None:
    """A finished text as JSON, if it is one value in JSON or Python."""
    source, pieces = Source(), list[bytes]()
    source.data += text.strip()
    source.has_ended = True
    try:
        list(LiteralReader(source, pieces.append, is_python=True).value())
    except Mismatch:
        return None
    return b"".join(pieces) if source.position == len(source.data) else None


class LiteralReader:
    """Reads one value. After a mismatch, the source stands at the first byte that was not emitted."""

    def __init__(
        self, source: Source, emit: Emit, *, is_python: bool = False, string_quote: str = ""
    ) -> None:
        """`string_quote` stands around strings that have no escapes. Keys are then bare."""
        self._source, self._emit = source, emit
        self._is_python, self._quote = is_python, string_quote.encode()

    def value(self, depth: int = 0) -> Reading[None]:
        source = self._source
        yield from source.skip_blanks(_LONGEST_INDENT)
        if depth > _MAX_DEPTH:
            raise Mismatch
        if (yield from source.take(b"{")):
            yield from self._items(b"{}", b"}", lambda: self._member(depth))
        elif (yield from source.take(b"[")):
            yield from self._items(b"[]", b"]", lambda: self.value(depth + 1))
        elif self._is_python and (yield from source.take(b"(")):
            yield from self._items(b"[]", b")", lambda: self.value(depth + 1))
        elif not (yield from self._string(self._ends_item)):
            yield from self._word()

    def keywords(self) -> Reading[None]:
        """A Python call's arguments, from their opening bracket."""
        if not (yield from self._source.looking_at(self._opens_keywords())):
            raise Mismatch
        yield from self._source.expect("(")
        yield from self._items(b"{}", b")", self._keyword)

    def _items(self, brackets: bytes, closer: bytes, item: Callable[[], Reading[None]]) -> Reading[None]:
        source, separator = self._source, b""
        self._emit(brackets[:1])
        while not (yield from self._take(closer)):
            self._emit(separator)
            yield from item()
            separator = b", "
            if not ((yield from self._take(b",")) or (yield from source.looking_at(self._take(closer)))):
                raise Mismatch
        self._emit(brackets[1:])

    def _member(self, depth: int) -> Reading[None]:
        yield from self._source.skip_blanks(_LONGEST_INDENT)
        if not (yield from self._string(self._ends_item)):
            key = (yield from self._source.take_while(_IN_A_BARE_KEY, LONGEST_LABEL)) if self._quote else b""
            if not key:
                raise Mismatch
            self._emit(quoted(key))
        if not (yield from self._take(b":")):
            raise Mismatch
        self._emit(b": ")
        yield from self.value(depth + 1)

    def _keyword(self) -> Reading[None]:
        start = self._source.position
        if not (key := (yield from self._take_keyword())):
            self._source.position = start
            raise Mismatch
        self._emit(quoted(key) + b": ")
        yield from self._source.skip_blanks()
        if not (yield from self._string(self._ends_keyword)):
            yield from self.value(1)

    def _take_keyword(self) -> Reading[bytes]:
        yield from self._source.skip_blanks(_LONGEST_INDENT)
        key = yield from self._source.take_while(_IN_A_KEYWORD, LONGEST_LABEL)
        return key if (yield from self._take(b"=")) else b""

    def _word(self) -> Reading[None]:
        word = yield from self._source.take_while(_IN_A_WORD, LONGEST_LABEL)
        if not (word in WORDS or NUMBER.fullmatch(word)):
            self._source.position -= len(word)
            raise Mismatch
        self._emit(WORDS.get(word, word))

    def _string(self, may_end: Callable[[], Reading[bool]]) -> Reading[bool]:
        """Read a string, if one begins here.

        Templates do not escape quotes other than JSON's, so such a quote ends the string only if `may_end`
        accepts what follows it.
        """
        source = self._source
        for quote in filter(None, (self._quote, b'"', b"'" * self._is_python)):
            if (yield from source.take(quote)):
                break
        else:
            return False
        is_closed = False

        def take_closer() -> Reading[bool]:
            is_there = yield from source.take(quote)
            return is_there and (quote == b'"' or (yield from source.looking_at(may_end())))

        def take_closer_or_see_escape() -> Reading[bool]:
            nonlocal is_closed
            is_closed = yield from source.attempt(take_closer())
            return is_closed or (quote != self._quote and (yield from source.peek()) == b"\\")

        self._emit(b'"')
        stops = quote[:1] + b"\\"
        while not is_closed:
            if not (yield from source.pass_until(stops, take_closer_or_see_escape, self._emit_escaped)):
                raise Mismatch
            if not is_closed:
                yield from self._escape()
        self._emit(b'"')
        return True

    def _escape(self) -> Reading[None]:
        source, start = self._source, self._source.position
        source.position += 1
        kind = yield from source.peek()
        source.position += len(kind)
        digits = 4 if kind == b"u" else _PYTHON_ESCAPES.get(kind, 0) * self._is_python
        is_whole = len((yield from source.take_while(_HEX_DIGIT, digits))) == digits
        if kind and is_whole and kind in b'"\\/bfnrtu':
            self._emit(source.since(start))
        elif self._is_python and is_whole and (text := _python_escape(source.since(start))) is not None:
            self._emit_escaped(text)
        elif self._is_python:  # as in Python, an unknown escape keeps its backslash
            source.position = start + 1
            self._emit_escaped(b"\\")
        else:
            source.position = start
            raise Mismatch

    def _ends_item(self) -> Reading[bool]:
        yield from self._source.skip_blanks(_LONGEST_INDENT)
        return (yield from self._source.peek()) in b",:)]}"

    def _ends_keyword(self) -> Reading[bool]:
        if (yield from self._take(b",")) and (yield from self._source.attempt(self._sees_keyword())):
            return True
        if not (yield from self._take(b")")):
            return False
        return (yield from self._source.take_markup("]", ",")) or (yield from self._source.at_end())

    def _opens_keywords(self) -> Reading[bool]:
        is_open = yield from self._take(b"(")
        return is_open and ((yield from self._take(b")")) or (yield from self._sees_keyword()))

    def _sees_keyword(self) -> Reading[bool]:
        return bool((yield from self._take_keyword()))

    def _take(self, literal: bytes) -> Reading[bool]:
        start = self._source.position
        yield from self._source.skip_blanks(_LONGEST_INDENT)
        if not (is_there := (yield from self._source.take(literal))):
            self._source.position = start
        return is_there

    def _emit_escaped(self, text: bytes) -> None:
        self._emit(escaped(text))


def _python_escape(sequence: bytes) -> bytes | None:
    if sequence[1:2] not in _PYTHON_ESCAPES:
        return None
    try:
        return codecs.decode(sequence, "unicode_escape").encode()
    except UnicodeError:  # it is no character
        return None
