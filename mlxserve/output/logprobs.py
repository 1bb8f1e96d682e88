"""Log-probabilities that spell the answer exactly.

The answer lags behind the tokens, since text is held back while it may be a delimiter, a call or a stop
string, and some of it is never sent. So each byte is followed from its token until it is sent or dropped.
"""

import codecs
from collections import deque
from dataclasses import dataclass, replace

from mlxserve.core.events import TokenLogprob


@dataclass(eq=False)
class _Token:
    logprob: TokenLogprob
    num_pending: int
    """How many of its bytes are neither sent nor dropped yet."""
    sent: bytes = b""


class AnswerLogprobs:
    def __init__(self) -> None:
        # These two hold each byte's token, in the order of the bytes.
        self._unsorted: deque[_Token] = deque()
        self._in_answer: deque[_Token] = deque()
        self._being_sent: deque[_Token] = deque()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, logprob: TokenLogprob) -> None:
        size = len(logprob.piece)
        self._unsorted += [_Token(logprob, size)] * size

    def insert(self, text: bytes) -> None:
        """Put text into the answer that no token holds."""
        self._in_answer += [_Token(TokenLogprob(text, "", None), len(text))] * len(text)

    def sort(self, size: int, *, is_answer: bool) -> None:
        """Say whether the next `size` bytes of the reply belong to the answer."""
        for token in [self._unsorted.popleft() for _ in range(size)]:
            if is_answer:
                self._in_answer.append(token)
            else:
                token.num_pending -= 1

    def drop(self, size: int) -> None:
        """The next `size` bytes of the answer will not be sent."""
        for _ in range(size):
            self._in_answer.popleft().num_pending -= 1

    def send(self, text: bytes, *, is_last: bool = False) -> tuple[TokenLogprob, ...]:
        """The entries that are complete once `text` is sent. Each has only what was sent of its token."""
        for byte in text:
            token = self._in_answer.popleft()
            if not token.sent:
                self._being_sent.append(token)
            token.sent += bytes([byte])
            token.num_pending -= 1
        entries = []
        while self._being_sent and (is_last or not self._being_sent[0].num_pending):
            token = self._being_sent.popleft()
            # A character that spans tokens is in the text of the last of them.
            spelled = self._decoder.decode(token.sent, final=is_last and not self._being_sent)
            entries.append(replace(token.logprob, piece=token.sent, text=spelled))
        return tuple(entries)
