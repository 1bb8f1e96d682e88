"""Says what each token of a reply is: reasoning, answer, tool call or markup. It never steers."""

from collections import deque
from collections.abc import Sequence
from enum import Enum, auto
from typing import Protocol

from mlxserve.models.vocabulary import Vocabulary
from mlxserve.thinking.markers import Marker, MarkerScanner
from mlxserve.thinking.protocols import ReasoningProtocol

_LONGEST_HEADER = 256


class Opening(Enum):
    """Where the prompt leaves off."""

    UNOPENED = auto()
    OPEN = auto()
    CLOSED = auto()
    ANSWERING = auto()


class Channel(Enum):
    MARKUP = auto()
    """Delimiters, and the white space before a block or an answer."""
    REASONING = auto()
    ANSWER = auto()
    CALL = auto()
    CALL_END = auto()


Piece = tuple[Channel, bytes]


class CallSyntax(Protocol):
    """Texts include the call's own delimiters."""

    @property
    def start(self) -> str: ...
    @property
    def end(self) -> str: ...
    @property
    def bare_starts(self) -> Sequence[str]: ...
    def may_become_call(self, text: bytes) -> bool: ...
    def is_call(self, text: bytes) -> bool: ...


class Channels:
    def __init__(
        self,
        vocabulary: Vocabulary,
        protocol: ReasoningProtocol,
        opening: Opening,
        calls: CallSyntax | None,
        *,
        calls_end_thinking: bool,
        expects_header: bool,
    ) -> None:
        def markers(*texts: str) -> tuple[Marker, ...]:
            return tuple(Marker.of(text, vocabulary) for text in texts if text)

        self.start, self.end = markers(protocol.start, protocol.end)
        self._vocabulary, self._headers, self._calls = vocabulary, protocol.headers, calls
        marks_calls = calls if not protocol.headers else None
        self._call_start = markers(marks_calls.start) if marks_calls else ()
        self._call_end = markers(marks_calls.end) if marks_calls else ()
        self._bare_starts = markers(*marks_calls.bare_starts) if marks_calls else ()
        self._call_start_in_thought = self._call_start if calls_end_thinking else ()

        self.current = {Opening.OPEN: Channel.REASONING, Opening.ANSWERING: Channel.ANSWER}.get(
            opening, Channel.MARKUP
        )
        self.had_block = opening is Opening.OPEN
        self.has_answered = False
        self.blocks_closed = 0
        self.reasoning_tokens = 0
        self.header: bytes | None = b"" if expects_header else None
        self.possible_call: bytes | None = None
        """Held while it is not known whether the thinking mentions a call or ends in one."""
        self._tokens_before_call = 0
        self._drops_closer = opening is Opening.CLOSED
        self._opener_is_redundant = True
        self._follows_call = False
        self._scanner = MarkerScanner()
        self._recent: deque[tuple[int, bool]] = deque(maxlen=64)  # each token's bytes, and if it counted
        self._pieces: list[Piece] = []

    @property
    def held(self) -> bytes:
        return self._scanner.held

    def feed(self, token: int, *, chosen: bool) -> list[Piece]:
        piece = self._vocabulary.piece(token)
        counted = chosen and self.current is Channel.REASONING
        self.reasoning_tokens += counted
        self._recent.append((len(piece), counted))
        self._route_all(token, piece)
        return self._take_pieces()

    def flush(self) -> list[Piece]:
        """At the end of the reply, what only looked like the start of something is text."""
        if self.possible_call is not None:
            self._settle_call(self._scanner.release())
        self._emit(
            Channel.ANSWER if self.current is Channel.MARKUP else self.current, self._scanner.release()
        )
        return self._take_pieces()

    def continues_call(self, token: int) -> bool:
        assert self._calls and self.possible_call is not None
        if token in self._vocabulary.stop_tokens:
            return self._calls.is_call(self.possible_call + self.held)
        piece = self._vocabulary.piece(token)
        if any(marker.text.startswith(self.held + piece) for marker in (*self._call_end, self.end)):
            return True
        return self._calls.may_become_call(self.possible_call + self.held + piece)

    def dismiss_call(self) -> None:
        """It was only a mention."""
        if self._calls and self.possible_call is not None:
            text, self.possible_call, opener = self.possible_call, None, self._calls.start.encode()
            self._emit(Channel.REASONING, opener)
            self._route_all(None, text.removeprefix(opener) + self._scanner.release())

    def _route_all(self, token: int | None, piece: bytes) -> None:
        rest = self._route(token, piece)
        while rest:
            rest = self._route(None, rest)

    def _route(self, token: int | None, piece: bytes) -> bytes:
        """Sort bytes up to the next change of channel, and return the rest."""
        if self.current is Channel.REASONING:
            in_call = self.possible_call is not None
            return self._route_possible_call(token, piece) if in_call else self._route_reasoning(token, piece)
        if self.current is Channel.ANSWER:
            return self._route_answer(token, piece)
        if self.current is Channel.CALL:
            return self._route_call(token, piece)
        return self._route_lead(token, piece) if self.header is None else self._route_header(piece)

    def _route_lead(self, token: int | None, piece: bytes) -> bytes:
        if not self.held:
            blank, piece = piece[: len(piece) - len(piece.lstrip())], piece.lstrip()
            self._emit(Channel.MARKUP, blank)
        markers = (self.start, *self._call_start, *self._bare_starts, *[self.end] * self._drops_closer)
        text, marker, rest = self._scanner.scan(token, piece, () if self._headers else markers, anchored=True)
        if marker is None:
            if text:
                self.current, self.has_answered, self._drops_closer = Channel.ANSWER, True, False
            return text
        if marker is self.start:
            self._open_block(marker.text)
        elif marker is self.end:
            self._emit(Channel.MARKUP, marker.text)
        else:
            self._open_call(marker.text)
        return rest

    def _route_header(self, piece: bytes) -> bytes:
        assert self._headers and self.header is not None
        header, end, rest = (self.header + piece).partition(self._headers.end.encode())
        call_word = self._headers.call_word.encode()
        begun = header.lstrip()[:2]
        if not (b"<|".startswith(begun) or call_word.startswith(begun)) or len(header) > _LONGEST_HEADER:
            self.header = None
            return header + end + rest
        self.header = None if end else header
        if not end:
            return b""
        if call_word in header:
            self._open_call(header + end)
        elif self._headers.reasoning_word.encode() in header:
            self._open_block(header + end)
        else:
            self._emit(Channel.MARKUP, header + end)
            self._emit(Channel.ANSWER, b"\n\n" if self.has_answered else b"")
        return rest

    def _route_reasoning(self, token: int | None, piece: bytes) -> bytes:
        markers = (self.end, self.start, *self._call_start_in_thought)
        text, marker, rest = self._scanner.scan(token, piece, markers)
        self._emit(Channel.REASONING, text)
        if marker is self.end:
            self._uncount(len(marker.text) + len(rest))
            self._emit(Channel.MARKUP, marker.text)
            self._close_block()
        elif marker is self.start:
            if self._opener_is_redundant:  # further openers count, or they could go on for ever
                self._uncount(len(marker.text) + len(rest))
            self._emit(Channel.MARKUP, marker.text)
        elif marker:
            self.possible_call = marker.text
            self._tokens_before_call = self.reasoning_tokens - self._counted_within(
                len(marker.text) + len(rest)
            )
        if marker or text.strip():
            self._opener_is_redundant = False
        return rest

    def _route_possible_call(self, token: int | None, piece: bytes) -> bytes:
        assert self._calls and self.possible_call is not None
        text, marker, rest = self._scanner.scan(token, piece, (self.end, *self._call_start, *self._call_end))
        self.possible_call += text
        if marker in self._call_end:
            self._settle_call(marker.text if marker else b"")
        elif marker:
            self._settle_call(b"")
            return self._route(token if marker.atomic else None, marker.text + rest)
        elif self._is_time_to_check(len(text)) and not self._calls.may_become_call(self.possible_call):
            self.dismiss_call()
        return rest

    def _is_time_to_check(self, added: int) -> bool:
        """A check reads the whole call, so long ones are checked now and then."""
        length = len(self.possible_call or b"")
        return length < 1024 or length // 512 != (length - added) // 512

    def _route_answer(self, token: int | None, piece: bytes) -> bytes:
        markers = (*self._call_start, *[self.end] * (self._drops_closer or bool(self._headers)))
        if self._follows_call and token == self.start.tokens[0] and self.start.atomic:
            self._open_block(piece)
            return b""
        self._follows_call = self._follows_call and not piece.strip()
        text, marker, rest = self._scanner.scan(token, piece, markers)
        self._emit(Channel.ANSWER, text)
        if marker is self.end:
            self._emit(Channel.MARKUP, marker.text)
            self._drops_closer = False
            if self._headers:
                self.current, self.header = Channel.MARKUP, b""
        elif marker:
            self._open_call(marker.text)
        return rest

    def _route_call(self, token: int | None, piece: bytes) -> bytes:
        # Without its end delimiter, a call runs to the next call or to the end of the reply.
        markers = (self.end,) if self._headers else (*self._call_end, *self._call_start)
        text, marker, rest = self._scanner.scan(token, piece, markers)
        self._emit(Channel.CALL, text)
        if marker:
            self._emit(Channel.CALL, marker.text if marker in self._call_end else b"")
            self._pieces.append((Channel.CALL_END, b""))
            self.current, self._follows_call = Channel.ANSWER, True
            if marker not in self._call_end:
                return self._route(token if marker.atomic else None, marker.text + rest)
        return rest

    def _open_block(self, delimiter: bytes) -> None:
        self._emit(Channel.MARKUP, delimiter)
        self._emit(Channel.REASONING, b"\n\n" if self._headers and self.had_block else b"")
        self.current, self.had_block = Channel.REASONING, True

    def _close_block(self) -> None:
        self.current, self.header, self._drops_closer = Channel.MARKUP, b"" if self._headers else None, True
        self.blocks_closed += 1

    def _open_call(self, delimiter: bytes) -> None:
        self._emit(Channel.CALL, delimiter)
        self.current, self.has_answered, self._drops_closer = Channel.CALL, True, False

    def _settle_call(self, ending: bytes) -> None:
        assert self._calls and self.possible_call is not None
        self.possible_call += ending
        if not (self._calls.may_become_call(self.possible_call) and self._calls.is_call(self.possible_call)):
            self.dismiss_call()
            return
        self._pieces += [(Channel.CALL, self.possible_call), (Channel.CALL_END, b"")]
        self._close_block()
        self.current, self.has_answered = Channel.ANSWER, True
        self.possible_call, self.reasoning_tokens = None, self._tokens_before_call

    def _counted_within(self, last_bytes: int) -> int:
        count = 0
        for size, counted in reversed(self._recent):
            if (last_bytes := last_bytes - size) < 0:
                break
            count += counted
        return count

    def _uncount(self, delimiter_bytes: int) -> None:
        """Give back the tokens that turned out to be nothing but delimiter."""
        self.reasoning_tokens -= self._counted_within(delimiter_bytes)
        self._recent.clear()

    def _emit(self, channel: Channel, text: bytes) -> None:
        if text:
            self._pieces.append((channel, text))

    def _take_pieces(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces
