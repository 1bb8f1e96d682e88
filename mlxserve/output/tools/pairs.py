"""Arguments as tagged pairs of a key and a bare value.

Nothing is escaped there, so a closing tag ends a value only if what follows it continues the call.
"""

import re
from collections.abc import Callable

from mlxserve.core.json_schema import Types
from mlxserve.output.tools.formats import Pair
from mlxserve.output.tools.literals import escaped, quoted
from mlxserve.output.tools.parameters import Parameters, may_become_typed, typed
from mlxserve.output.tools.source import LONGEST_LABEL, Emit, Mismatch, Reading, Source

_IN_A_KEY = re.compile(rb"[^\n]")
_LONGEST_SCALAR = 64


class _Value:
    """A string is passed on as it comes. Anything else waits until it is known to fit its type."""

    def __init__(self, types: Types, strings: set[str], emit: Emit) -> None:
        self._types, self._strings, self._emit = types, strings, emit
        self._held: bytearray | None = bytearray()

    def add(self, text: bytes) -> None:
        if self._held is None:
            self._emit(escaped(text))
            return
        self._held += text
        if not may_become_typed(bytes(self._held[:_LONGEST_SCALAR]), self._types):
            self.begin_string()
            self._held = None

    def begin_string(self) -> None:
        if self._held is not None:
            self._emit(b'"' + escaped(bytes(self._held)))

    def close(self) -> None:
        if self._held is None:
            self._emit(b'"')
        else:
            text = bytes(self._held)
            is_listed = text.decode(errors="replace") in self._strings
            self._emit((None if is_listed else typed(text, self._types)) or quoted(text))


class PairReader:
    def __init__(
        self,
        source: Source,
        emit: Emit,
        pair: Pair,
        parameters: Parameters,
        take_foot: Callable[[], Reading[bool]],
        take_last_foot: Callable[[], Reading[bool]],
    ) -> None:
        """`take_foot` finds the end of the call, and `take_last_foot` one that is surely not a value's."""
        self.lacked_a_tag = False
        self._source, self._emit, self._pair, self._parameters = source, emit, pair, parameters
        self._take_foot, self._take_last_foot = take_foot, take_last_foot
        self._betweens = [between for between in (pair.between, pair.between_if_typed) if between]
        names = (name.encode(errors="replace") for name in parameters.names)
        self._keys = sorted(names, key=len, reverse=True)

    def arguments(self) -> Reading[None]:
        separator = b"{"
        while opening := (yield from self._take_opening()):
            key, types = opening
            self._emit(separator + quoted(key) + b": ")
            strings = self._parameters.strings_of(key.decode(errors="replace"))
            separator, value = b", ", _Value(types, strings, self._emit)
            if not (yield from self._source.pass_until(b"\n<", self._take_closer, value.add)):
                value.begin_string()
                raise Mismatch
            value.close()
        if separator == b"{" and not (yield from self._source.looking_at(self._take_foot())):
            raise Mismatch
        self._emit(b"{}" if separator == b"{" else b"}")

    def _take_opening(self) -> Reading[tuple[bytes, Types] | None]:
        source, pair, start = self._source, self._pair, self._source.position
        key = (yield from self._take_key()) if (yield from source.take_markup(pair.before)) else None
        if key is None:
            source.position = start
            return None
        types = self._parameters.types_of(key.decode(errors="replace"))
        if pair.between_if_typed:  # the mark decides only where the schema leaves a choice
            is_string = yield from source.sees_markup(pair.between)
            types = (types & {"string"} if is_string else types - {"string"}) or types
        yield from source.expect(*self._betweens)
        yield from source.take(pair.between.removeprefix(pair.between.rstrip()).encode())
        return key, types

    def _take_key(self) -> Reading[bytes | None]:
        """Take an argument's key. A key that the schema names may hold any character."""
        source, start = self._source, self._source.position
        for key in self._keys:
            if (yield from source.take(key)) and (yield from source.sees_markup(*self._betweens)):
                return key
            source.position = start
        while not (yield from source.sees_markup(*self._betweens)):
            if source.position - start > LONGEST_LABEL or not (yield from source.take_while(_IN_A_KEY, 1)):
                return None
        return source.since(start).strip()

    def _take_closer(self) -> Reading[bool]:
        """Take a value's closing tag, with only as much white space before it as the format puts there."""
        source, tag = self._source, self._pair.after.strip()
        yield from source.take(self._pair.after.partition(tag)[0].encode())
        if (yield from source.take(tag.encode())):
            return (yield from source.looking_at(self._call_goes_on()))
        is_last = (yield from source.peek()) == b"<" and (
            yield from source.looking_at(self._take_last_foot())
        )
        self.lacked_a_tag |= is_last
        return is_last

    def _call_goes_on(self) -> Reading[bool]:
        return bool((yield from self._take_opening())) or (yield from self._take_foot())
