"""Text that is still being written. Each way of reading it is a generator that pauses until it has enough."""

import re
from collections.abc import Callable, Generator, Iterable
from functools import cache
from typing import TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Emit = Callable[[bytes], None]

LONGEST_GAP = 16
"""The most white space within markup, so that a thought cannot outlast its budget as a possible call."""
LONGEST_LABEL = 1024


class Mismatch(Exception):
    """The text is not what the format has here."""


class Source:
    def __init__(self) -> None:
        self.data = bytearray()
        self.position = 0
        self.has_ended = False
        self.is_cut = False
        """The text ended although the model had more to write."""

    def since(self, start: int) -> bytes:
        return bytes(self.data[start : self.position])

    def peek(self) -> Reading[bytes]:
        """The next byte, or none at the end."""
        while self.position == len(self.data) and not self.has_ended:
            yield
        return bytes(self.data[self.position : self.position + 1])

    def take(self, literal: bytes) -> Reading[bool]:
        while len(self.data) - self.position < len(literal) and not self.has_ended:
            if not literal.startswith(self.data[self.position :]):
                return False
            yield
        is_there = self.data.startswith(literal, self.position)
        self.position += len(literal) * is_there
        return is_there

    def take_while(self, pattern: re.Pattern[bytes], most: int) -> Reading[bytes]:
        """Take up to `most` bytes, for as long as each matches `pattern`."""
        start = self.position
        while self.position - start < most and pattern.match((yield from self.peek())):
            self.position += 1
        return self.since(start)

    def skip_blanks(self, most: int = LONGEST_GAP) -> Reading[None]:
        yield from self.take_while(_BLANK, most)

    def take_markup(self, *spellings: str) -> Reading[bool]:
        """Take the first spelling that is there. White space may vary, and `*` is a short run of anything."""
        start = self.position
        for spelling in spellings:
            if (yield from self._take_parts(_parts_of(spelling))):
                return True
            self.position = start
        return False

    def sees_markup(self, *spellings: str) -> Reading[bool]:
        return (yield from self.looking_at(self.take_markup(*spellings)))

    def expect(self, *spellings: str) -> Reading[None]:
        if not (yield from self.take_markup(*spellings)):
            raise Mismatch

    def at_end(self) -> Reading[bool]:
        """Take any white space, and say whether the text ends there."""
        yield from self.skip_blanks()
        return not (yield from self.peek())

    def looking_at(self, reading: Reading[bool]) -> Reading[bool]:
        """Whether `reading` would succeed here. Nothing is taken."""
        start = self.position
        is_there = yield from reading
        self.position = start
        return is_there

    def attempt(self, reading: Reading[bool]) -> Reading[bool]:
        """Run `reading`, and give back what it took if it fails."""
        start = self.position
        if not (is_there := (yield from reading)):
            self.position = start
        return is_there

    def pass_until(
        self, first_bytes: Iterable[int], take_ending: Callable[[], Reading[bool]], emit: Emit
    ) -> Reading[bool]:
        """Emit all up to an ending, which begins with one of `first_bytes`. False if the text ends first."""
        candidates = re.compile(b"[" + re.escape(bytes(first_bytes)) + b"]")
        while (yield from self.peek()):
            start, found = self.position, candidates.search(self.data, self.position)
            self.position = found.start() if found else len(self.data)
            if self.position == start:
                if (yield from self.attempt(take_ending())):
                    return True
                self.position += 1
            emit(self.since(start))
        return False

    def _take_parts(self, parts: tuple[bytes, ...]) -> Reading[bool]:
        may_skip = 0
        for part in parts:
            if part == b"*":
                may_skip = LONGEST_LABEL
                continue
            yield from self.skip_blanks()
            while not (yield from self.take(part)):
                if not (may_skip and (yield from self.peek())):
                    return False
                self.position, may_skip = self.position + 1, may_skip - 1
            may_skip = 0
        return True


_BLANK = re.compile(rb"\s")


@cache
def _parts_of(markup: str) -> tuple[bytes, ...]:
    return tuple(part.encode() for part in re.findall(r'<[^<>\s]*>?|[^\s<"*]+|["*]', markup))
