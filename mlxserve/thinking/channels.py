"""Says what each token of a reply is: reasoning, answer, tool call or markup. It never steers."""

from collections import deque
from enum import Enum, auto

from mlxserve.models.vocabulary import Vocabulary
from mlxserve.thinking.calls import CallSyntax, OpenCall
from mlxserve.thinking.margin import Margin
from mlxserve.thinking.markers import Marker, MarkerScanner
from mlxserve.thinking.pieces import Channel, Piece, Unrouted
from mlxserve.thinking.protocols import ReasoningProtocol

_HEADER_BEGINNINGS = (b"<|", b"to")
_LONGEST_HEADER = 256
_LONGEST_CALL_TO_TRY = 256  # in tokens
# When a call turns out to be text, at most this many bytes of it are routed again. With no bound, a loop of
# openers would take quadratic time.
_MOST_READ_AGAIN = 256


class Opening(Enum):
    """Where the prompt leaves off."""

    UNOPENED = auto()
    """The model may open a thinking block."""
    OPEN = auto()
    """The prompt has opened the block."""
    CLOSED = auto()
    """The prompt has closed the block, or has turned thinking off."""
    ANSWERING = auto()
    """The reply continues an answer."""

    @property
    def may_think(self) -> bool:
        return self in (Opening.UNOPENED, Opening.OPEN)


_FIRST_CHANNEL = {Opening.OPEN: Channel.REASONING, Opening.ANSWERING: Channel.ANSWER}


class Channels:
    def __init__(
        self,
        vocabulary: Vocabulary,
        protocol: ReasoningProtocol,
        opening: Opening,
        calls: CallSyntax | None,
        margin: Margin | None,
        *,
        calls_end_thinking: bool,
        expects_header: bool,
    ) -> None:
        """With no `margin`, all white space before the answer is markup, and none is held back."""

        def markers(*texts: str) -> tuple[Marker, ...]:
            return tuple(Marker.of(text, vocabulary) for text in texts if text)

        self.start, self.end = markers(protocol.start, protocol.end)
        self._vocabulary, self._headers, self._calls = vocabulary, protocol.headers, calls
        self._answer_markup = markers(*protocol.answer_markup)
        self.answer_end = self._answer_markup[1] if protocol.frame else None
        # Where a header is itself the start of a call, there is no delimiter to look for.
        delimited_calls = None if protocol.headers and protocol.headers.call_word else calls
        self._call_start = markers(delimited_calls.start) if delimited_calls else ()
        self._inline_starts = markers(*delimited_calls.inline_starts) if delimited_calls else ()
        self._answer_starts = markers(*delimited_calls.answer_starts) if delimited_calls else ()
        may_call_in_thought = calls_end_thinking and not protocol.headers
        self._call_starts_in_thought = (
            (*self._call_start, *self._inline_starts) if may_call_in_thought else ()
        )

        self.current = _FIRST_CHANNEL.get(opening, Channel.MARKUP)
        self.had_block = opening is Opening.OPEN
        self.has_answered = False
        self.has_left_answer = False
        """The frame's answer is over, so that only calls belong here."""
        self.blocks_closed = 0
        self.reasoning_tokens = 0
        self.header: bytes | None = b"" if expects_header else None
        """The part of a header that has been read, or None if no header is being read."""
        self._call: OpenCall | None = None
        self._call_before_close: tuple[bytes, list[Piece]] | None = None
        """The text and pieces of a whole call just before the block closed. It counts if the turn ends now.
        """
        self._unrouted: deque[Unrouted] = deque()
        self._tokens_before_call = 0
        self._drops_closer = opening is Opening.CLOSED
        """Whether a stray closing delimiter is markup here, and not the answer's text."""
        self._opener_is_redundant = True
        """Whether the thinking is still empty, so that a repeated opener is not counted as reasoning."""
        self._follows_call = False
        self._margin = margin
        self._scanner = MarkerScanner()
        self._recent: deque[tuple[int, bool]] = deque(maxlen=64)  # each token's bytes, and if it counted
        self._pieces: list[Piece] = []
        self._answer = bytearray()

    @property
    def held(self) -> bytes:
        return self._scanner.held

    @property
    def has_possible_call(self) -> bool:
        """True while it is unknown whether the thinking only mentions a call or ends in one."""
        return self._call is not None and self.current is Channel.REASONING

    @property
    def may_stop(self) -> bool:
        return self.has_answered or self._call_before_close is not None

    def feed(self, token: int, *, chosen: bool) -> list[Piece]:
        piece = self._vocabulary.piece(token)
        counted = chosen and self.current is Channel.REASONING
        self.reasoning_tokens += counted
        self._recent.append((len(piece), counted))
        self._unrouted.append((token, piece))
        self._route_all()
        return self._take_pieces()

    def keep_white_space(self) -> None:
        """From here on all white space is the answer's, since a grammar asked for it."""
        self._release_margin(is_before_text=False)
        self._margin = self._margin and Margin(drops_line_breaks=False, drops_space=False)

    def flush(self, *, is_cut: bool = False) -> list[Piece]:
        """At the end of the reply, what only looked like the start of something is text."""
        while self._call:
            self._feed_call(None, self._scanner.release())
            if self._call:
                self._take_from_reader(self._call.reader.finish(is_cut=is_cut))
            self._route_all()
        self._resolve_call_before_close(is_call=not (is_cut or self.held))
        self._release_margin(is_before_text=True)
        channel = Channel.ANSWER if self.current is Channel.MARKUP else self.current
        self._emit(Channel.MARKUP if self._holds_part_of_a_frame() else channel, self._scanner.release())
        return self._take_pieces()

    def continues_call(self, token: int) -> bool:
        """Whether the possible call would still be one after this token. This reads the call again."""
        assert self._calls and self._call
        is_stop, piece = token in self._vocabulary.stop_tokens, self._vocabulary.piece(token)
        if not is_stop and (
            len(self._call.tokens) > _LONGEST_CALL_TO_TRY or self.end.text.startswith(self.held + piece)
        ):
            return True
        trial = self._calls.reader(in_thought=True)
        trial.feed(self._call.text + self.held + (b"" if is_stop else piece))
        if is_stop:
            trial.finish()
        return not trial.is_done or trial.length > 0

    def dismiss_call(self) -> None:
        """Treat the possible call as reasoning that only mentions one."""
        while self.has_possible_call:
            self._unread_call(0)
            self._route_all()

    def _holds_part_of_a_frame(self) -> bool:
        """Whether the held bytes begin a frame's delimiter, whose first token is never ordinary text."""
        first_tokens = {marker.tokens[0] for marker in self._answer_markup} & self._vocabulary.added.keys()
        return self.held.startswith(tuple(map(self._vocabulary.piece, first_tokens)))

    def _route_all(self) -> None:
        while self._unrouted:
            if rest := self._route(*self._unrouted.popleft()):
                self._unrouted.appendleft((None, rest))

    def _route(self, token: int | None, piece: bytes) -> bytes:
        """Sort bytes up to the next change of channel, and return the rest."""
        if self.has_possible_call:
            return self._route_possible_call(token, piece)
        if self.current is Channel.REASONING:
            return self._route_reasoning(token, piece)
        if self.current is Channel.ANSWER:
            return self._route_answer(token, piece)
        if self.current is Channel.CALL:
            self._feed_call(token, piece)
            return b""
        return self._route_between_parts(token, piece) if self.header is None else self._route_header(piece)

    def _route_between_parts(self, token: int | None, piece: bytes) -> bytes:
        """Before a block or an answer, the first thing that is not white space says what begins."""
        if not self.held:
            blank, piece = piece[: len(piece) - len(piece.lstrip())], piece.lstrip()
            if self._margin:
                self._margin.held += blank
            else:
                self._emit(Channel.MARKUP, blank)
        call_starts = (*self._call_start, *self._inline_starts, *self._answer_starts)
        closer = (self.end,) if self._drops_closer else ()
        delimiters = () if self._headers else (self.start, *closer)
        markers = (*delimiters, *call_starts, *self._answer_markup)
        text, marker, rest = self._scanner.scan(token, piece, markers, anchored=True)
        if marker and marker in self._answer_markup:
            self._release_margin(is_before_text=False)
            self._skip_frame_marker(marker)
            return rest
        if text or marker:
            self._resolve_call_before_close(is_call=False)
            # What begins like a call may yet be text.
            self._release_margin(is_before_text=marker not in delimiters)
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
        if not any(known.startswith(begun) for known in _HEADER_BEGINNINGS) or len(header) > _LONGEST_HEADER:
            self.header = None
            return header + end + rest
        self.header = None if end else header
        if not end:
            return b""
        if self._calls and call_word and call_word in header:
            self._open_call(header + end)
        elif self._headers.reasoning_word.encode() in header + end:
            self._open_block(header + end)
        else:
            self._emit(Channel.MARKUP, header + end)
            self._pieces += [(Channel.BREAK, b"")] if self.has_answered else []
        return rest

    def _route_reasoning(self, token: int | None, piece: bytes) -> bytes:
        markers = (self.end, self.start, *self._call_starts_in_thought)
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
            self._begin_reading(marker.text)
            opener_tokens = self._counted_within(len(marker.text) + len(rest))
            self._tokens_before_call = self.reasoning_tokens - opener_tokens
        if marker or text.strip():
            self._opener_is_redundant = False
        return rest

    def _route_possible_call(self, token: int | None, piece: bytes) -> bytes:
        assert self._call
        text, marker, rest = self._scanner.scan(token, piece, (self.end,))
        if not marker:
            self._feed_call(token if text == piece else None, text)
            return b""
        self._unrouted.extendleft([(None, rest), (token if marker.atomic else None, marker.text)])
        self._feed_call(None, text)
        if (call := self._call) and (pieces := call.reader.finish()):
            self._call, self._call_before_close = None, (call.text, pieces)
        elif call:
            self._unread_call(0)
        return b""

    def _route_answer(self, token: int | None, piece: bytes) -> bytes:
        markers = (
            *self._call_start,
            *self._inline_starts,
            *self._answer_markup,
            *((self.end,) if self._drops_closer or self._headers else ()),
        )
        if self._follows_call and token == self.start.tokens[0] and self.start.atomic:
            self._emit(Channel.ANSWER, self._scanner.release())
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
        elif marker and marker in self._answer_markup:
            self._skip_frame_marker(marker)
        elif marker and marker in self._inline_starts and self._is_in_a_code_block():
            self._emit(Channel.ANSWER, marker.text)
        elif marker:
            self._open_call(marker.text)
        return rest

    def _is_in_a_code_block(self) -> bool:
        """There, what looks like a call is only an example of one."""
        return self._answer.count(b"```") % 2 == 1

    def _skip_frame_marker(self, marker: Marker) -> None:
        self._emit(Channel.MARKUP, marker.text)
        self.has_left_answer = self.has_left_answer or marker is self.answer_end

    def _open_block(self, delimiter: bytes) -> None:
        self._emit(Channel.MARKUP, delimiter)
        self._pieces += [(Channel.BREAK, b"")] if self._headers and self.had_block else []
        self.current, self.had_block = Channel.REASONING, True

    def _close_block(self) -> None:
        self.current, self._drops_closer = Channel.MARKUP, True
        self.header = b"" if self._headers else None
        self.blocks_closed += 1
        if self._margin:
            self._margin.drops_line_breaks = True

    def _release_margin(self, *, is_before_text: bool) -> None:
        if self._margin:
            apart, indentation = self._margin.release()
            self._emit(Channel.MARKUP, apart)
            self._emit(Channel.ANSWER if is_before_text else Channel.MARKUP, indentation)

    def _open_call(self, opener: bytes) -> None:
        self.current, self.has_answered, self._drops_closer = Channel.CALL, True, False
        self._begin_reading(opener)

    def _begin_reading(self, opener: bytes) -> None:
        assert self._calls
        self._call = OpenCall(self._calls.reader(in_thought=self.current is Channel.REASONING), opener)
        self._take_from_reader(self._call.reader.feed(opener))

    def _feed_call(self, token: int | None, piece: bytes) -> None:
        assert self._call
        self._call.tokens.append((token, piece))
        self._take_from_reader(self._call.reader.feed(piece))

    def _take_from_reader(self, pieces: list[Piece]) -> None:
        assert self._call
        self._pieces += pieces
        if not (reader := self._call.reader).is_done:
            return
        if reader.length and self.current is Channel.REASONING:
            self._close_block()
            self.has_answered, self.reasoning_tokens = True, self._tokens_before_call
        if reader.length or self.current is Channel.CALL:
            self.current, self._follows_call = Channel.ANSWER, reader.length > 0
        self._unread_call(reader.length)

    def _unread_call(self, length: int) -> None:
        """End the open call. Its first `length` bytes were calls, and the rest is routed again."""
        assert self._call
        call, self._call = self._call, None
        channel = Channel.MARKUP if length else self.current
        length = length or max(len(call.opener), call.reader.position - _MOST_READ_AGAIN)
        self._emit(channel, call.text[:length])
        unread = [*call.tokens_after(length), (None, self._scanner.release())]
        self._unrouted.extendleft(each for each in reversed(unread) if each[1])

    def _resolve_call_before_close(self, *, is_call: bool) -> None:
        if self._call_before_close:
            text, pieces = self._call_before_close
            self._call_before_close = None
            if is_call:
                self._pieces += [*pieces, (Channel.MARKUP, text)]
                self.reasoning_tokens = self._tokens_before_call
            else:
                self._pieces.append((Channel.REASONING, text))

    def _counted_within(self, last_bytes: int) -> int:
        """How many tokens that lie wholly within the last bytes were counted as reasoning."""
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
        if channel is Channel.ANSWER and self._inline_starts:
            self._answer += text

    def _take_pieces(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces
