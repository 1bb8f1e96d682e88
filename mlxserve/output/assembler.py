"""Turns the state machine's pieces into deltas, and keeps their sum."""

import codecs
from collections.abc import Iterable

from mlxserve.core.events import AnswerDelta, CallDelta, Delta, ReasoningDelta, TokenLogprob
from mlxserve.core.request import Message, ToolCall
from mlxserve.output.stops import StopMatcher
from mlxserve.output.tools.reader import CallReader
from mlxserve.thinking.channels import Channel, Piece

_Decoder = codecs.getincrementaldecoder("utf-8")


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
        reader: CallReader | None = None,
        *,
        parallel: bool = True,
        verbatim: bool = False,
    ) -> None:
        """`verbatim` puts everything in the answer, delimiters and all, as a text completion does."""
        self._verbatim = verbatim
        self._reader = reader
        self._parallel = parallel
        self._call_text = ""
        self._gap = ""
        self.calls: list[ToolCall] = []
        self.dropped_calls = False
        self._stops = StopMatcher(stops)
        self._decoders = {channel: _Decoder("replace") for channel in Channel}
        self._trimmer = _Trimmer()
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._unsent_logprobs: list[TokenLogprob] = []
        self.logprobs: list[TokenLogprob] = []

    @property
    def stop_sequence(self) -> str | None:
        return self._stops.matched

    @property
    def is_complete(self) -> bool:
        return self.stop_sequence is not None or (bool(self.calls) and not self._parallel)

    def message(self, had_block: bool) -> Message:
        reasoning = "".join(self._reasoning) if had_block and not self._verbatim else None
        return Message("assistant", "".join(self._answer), reasoning, tuple(self.calls))

    def feed(self, pieces: Iterable[Piece], logprob: TokenLogprob | None = None) -> list[Delta]:
        deltas: list[Delta] = []
        for channel, piece in pieces:
            text = self._decoders[channel].decode(piece)
            if logprob and (self._verbatim or channel is Channel.ANSWER):
                self._unsent_logprobs.append(logprob)
                logprob = None
            if self._verbatim:
                deltas += self._verbatim_deltas(channel, text)
            elif channel is Channel.ANSWER:
                deltas += self._answer_deltas(self._stops.feed(text))
            elif channel is Channel.CALL:
                self._call_text += text
            elif channel is Channel.CALL_END:
                deltas += self._call_deltas()
            elif channel is Channel.REASONING and (text := self._trimmer.feed(text)):
                self._reasoning.append(text)
                deltas.append(ReasoningDelta(text))
        return deltas

    def flush(self) -> list[Delta]:
        """A character that the limit cut in two is dropped."""
        deltas = [*self._call_deltas(), *self._answer_deltas(self._stops.flush())]
        self._reader = None  # no call can follow now, so the last white space is the answer's
        return deltas if self.calls else [*deltas, *self._answer_deltas("")]

    def _call_deltas(self) -> list[Delta]:
        text, self._call_text = self._call_text, ""
        if not (self._reader and text) or self.is_complete:
            return []
        calls, rest = self._reader.read(text)
        if not calls:
            return self._answer_deltas(self._stops.feed(text))
        self.dropped_calls = len(calls) > 1 and not self._parallel
        calls = calls[:1] if self.dropped_calls else calls
        self.calls += calls
        deltas = [*self._answer_deltas(self._stops.flush()), *map(CallDelta, calls)]
        return deltas + self._answer_deltas(self._stops.feed(rest))

    def _verbatim_deltas(self, channel: Channel, text: str) -> list[Delta]:
        if channel is Channel.REASONING:
            self._reasoning.append(text)
        if channel is Channel.ANSWER or (text.isspace() and not self._reasoning):
            return self._answer_deltas(self._stops.feed(text))
        return self._answer_deltas(self._stops.flush() + text)

    def _answer_deltas(self, text: str) -> list[Delta]:
        text, self._gap = self._gap + text, ""
        if self._reader:  # white space around a call belongs to the call
            text = text.lstrip() if self.calls and not self._answer else text
            text, self._gap = text.rstrip(), text[len(text.rstrip()) :]
        if not text:
            return []
        delta = AnswerDelta(text, tuple(self._unsent_logprobs))
        self._answer.append(text)
        self.logprobs += self._unsent_logprobs
        self._unsent_logprobs.clear()
        return [delta]
