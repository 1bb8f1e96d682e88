"""Turns the state machine's pieces into deltas, and adds them up to the whole message."""

import codecs
import secrets
from collections.abc import Iterable

from mlxserve.core.events import AnswerDelta, ArgumentsDelta, CallStarted, Delta, ReasoningDelta
from mlxserve.core.request import Message, ToolCall
from mlxserve.output.logprobs import AnswerLogprobs
from mlxserve.output.stops import StopMatcher
from mlxserve.thinking.pieces import Channel, Piece

_Decoder = codecs.getincrementaldecoder("utf-8")
# The answer keeps bytes that are not UTF-8 until it is sent, so that each can be traced to its token.
_KEEPING_BYTES = "surrogateescape"
_CALL_CHANNELS = (Channel.CALL_NAME, Channel.CALL, Channel.CALL_END)
_PARAGRAPH_BREAK = "\n\n"


class _Trimmer:
    """Drops white space at both ends of a text that arrives in parts."""

    def __init__(self) -> None:
        self._begun = False
        self._trailing = ""

    def feed(self, text: str) -> str:
        text = self._trailing + text if self._begun else text.lstrip()
        visible = text.rstrip()
        self._trailing = text[len(visible) :]
        self._begun = self._begun or bool(visible)
        return visible


class ReplyAssembler:
    def __init__(
        self,
        stops: Iterable[str] = (),
        *,
        may_call: bool = False,
        parallel: bool = True,
        verbatim: bool = False,
        with_logprobs: bool = False,
    ) -> None:
        """`verbatim` puts everything in the answer, delimiters and all, as a text completion does."""
        self._verbatim = verbatim
        self._may_call = may_call
        self._parallel = parallel
        self._held_white_space = ""
        self._calls: list[tuple[CallStarted, list[str]]] = []
        self._has_ended_a_call = False
        self.dropped_calls = False
        self._stops = StopMatcher(stops)
        self._decoders = {channel: _Decoder("replace") for channel in Channel}
        self._decoders[Channel.ANSWER] = _Decoder(_KEEPING_BYTES)
        self._is_after_break = False
        self._trimmer = _Trimmer()
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self.logprobs = AnswerLogprobs() if with_logprobs else None
        """It must be given each token before the token's pieces are fed."""

    @property
    def stop_sequence(self) -> str | None:
        return self._stops.matched

    @property
    def is_complete(self) -> bool:
        has_its_call = not self._parallel and (self._has_ended_a_call or self.dropped_calls)
        return self.stop_sequence is not None or has_its_call

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def message(self, had_block: bool) -> Message:
        reasoning = "".join(self._reasoning) if had_block and not self._verbatim else None
        calls = tuple(ToolCall(call.id, call.name, "".join(pieces)) for call, pieces in self._calls)
        return Message("assistant", "".join(self._answer), reasoning, calls)

    def feed(self, pieces: Iterable[Piece]) -> list[Delta]:
        deltas: list[Delta] = []
        for channel, piece in pieces:
            if channel is Channel.BREAK:
                self._is_after_break = not self._verbatim
            elif channel in _CALL_CHANNELS:
                text = self._decoders[channel].decode(piece, final=channel is Channel.CALL_NAME)
                deltas += self._call_deltas(channel, text)
            else:
                deltas += self._text_deltas(channel, piece)
        return _with_arguments_joined(deltas)

    def flush(self) -> list[Delta]:
        """The last deltas of a reply. A character that the limit cut in two is dropped."""
        deltas = self._answer_deltas(self._stops.flush())
        self._may_call = False  # no call can follow now, so the last white space is the answer's
        deltas += [] if self._calls else self._answer_deltas("")
        if self.logprobs and (last := self.logprobs.send(b"", is_last=True)):
            deltas.append(AnswerDelta("", last))
        return deltas

    def _text_deltas(self, channel: Channel, piece: bytes) -> list[Delta]:
        is_answer, lead = self._verbatim or channel is Channel.ANSWER, ""
        if self._is_after_break and channel is not Channel.MARKUP:
            self._is_after_break, lead = False, _PARAGRAPH_BREAK
        if self.logprobs:
            self.logprobs.insert(lead.encode() if is_answer else b"")
            self.logprobs.sort(len(piece), is_answer=is_answer)
        text = lead + self._decoders[Channel.ANSWER if is_answer else channel].decode(piece)
        if self._verbatim:
            return self._verbatim_deltas(channel, text)
        if is_answer:
            return self._answer_deltas(self._stops.feed(text))
        if channel is Channel.REASONING and (text := self._trimmer.feed(text)):
            self._reasoning.append(text)
            return [ReasoningDelta(text)]
        return []

    def _call_deltas(self, channel: Channel, text: str) -> list[Delta]:
        if channel is Channel.CALL_NAME and self._calls and not self._parallel:
            self.dropped_calls = True
        if self.is_complete:
            return []
        if channel is Channel.CALL_NAME:
            answer = self._answer_deltas(self._stops.flush())
            self._calls.append((call := CallStarted(f"call_{secrets.token_hex(12)}", text), []))
            self._decoders[Channel.CALL].reset()
            return [*answer, call]
        self._has_ended_a_call = self._has_ended_a_call or channel is Channel.CALL_END
        self._calls[-1][1].append(text)
        return [ArgumentsDelta(text)] if text else []

    def _verbatim_deltas(self, channel: Channel, text: str) -> list[Delta]:
        if self.stop_sequence is not None:
            return []
        if channel is Channel.REASONING:
            self._reasoning.append(text)
        if channel is Channel.ANSWER or (text.isspace() and not self._reasoning):
            return self._answer_deltas(self._stops.feed(text))
        return self._answer_deltas(self._stops.flush() + text)

    def _answer_deltas(self, text: str) -> list[Delta]:
        text, self._held_white_space = self._held_white_space + text, ""
        if self._may_call:  # white space around a call belongs to the call
            text, self._held_white_space = text.rstrip(), text[len(text.rstrip()) :]
            text = self._without_gap(text) if self._calls and not self._answer else text
        if not text:
            return []
        written = text.encode(errors=_KEEPING_BYTES)
        self._answer.append(text := written.decode(errors="replace"))
        return [AnswerDelta(text, self.logprobs.send(written) if self.logprobs else ())]

    def _without_gap(self, text: str) -> str:
        """Drop the white space between a call and the answer, but not the indentation of a new line."""
        gap = text[: len(text) - len(text.lstrip())]
        gap = gap[: gap.rfind("\n") + 1] or gap
        if self.logprobs:
            self.logprobs.drop(len(gap.encode()))
        return text[len(gap) :]


def _with_arguments_joined(deltas: list[Delta]) -> list[Delta]:
    """Merge neighbouring deltas of arguments, since the reader's pieces are smaller than a token."""
    joined: list[Delta] = []
    for delta in deltas:
        if isinstance(delta, ArgumentsDelta) and joined and isinstance(joined[-1], ArgumentsDelta):
            joined[-1].text += delta.text
        else:
            joined.append(delta)
    return joined
