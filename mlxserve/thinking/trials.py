"""When to ask a thought for a trial answer, and whether that answer shows the model to be sure.

The rule was chosen on recorded thoughts, so measure again with `mlxserve bench --sweep` before changing it.
"""

import math
import re
from dataclasses import dataclass, field
from typing import Literal

from mlxserve.models.vocabulary import Vocabulary
from mlxserve.thinking.sentences import LOOK_BACK

MAX_TRIAL_TOKENS = 40
"""A trial's cue and answer together."""

_CUE = "\n\n**Final Answer**\n\\boxed{"
_SURE = 0.995
_LONGEST_ANSWER = 12
_USUAL_ANSWER = 3
_MAX_COST = 0.15
_SHORTEST_GAP = 40
_CODE_FENCE = b"```"
_LATEX_COMMAND = re.compile(r"\\[A-Za-z]+")
_WORD = re.compile(r"[A-Za-z]{2}|[^\W\d_A-Za-zα-ω]")

Verdict = Literal["sure", "unsure", "no short answer"]


@dataclass
class Trial:
    """`cue` is fed, and then the likeliest tokens are drawn until there is a verdict."""

    vocabulary: Vocabulary
    at: int
    """The thought's length."""
    last_words: str
    """What is left of the sentence, such as the full stop of a token that also ends the paragraph."""
    cue: tuple[int, ...]
    max_tokens: int
    """The most tokens of answer."""
    drawn: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    verdict: Verdict | None = None

    @property
    def tokens(self) -> list[int]:
        return [*self.cue, *self.drawn]

    @property
    def answer(self) -> bytes:
        return self.vocabulary.bytes_of(self.drawn)

    def read(self, token: int, logprob: float) -> None:
        before = self.answer
        self.drawn.append(token)
        self.logprobs.append(logprob)
        if self.answer.count(b"}") > self.answer.count(b"{"):
            self.verdict = "sure" if before.strip() else "no short answer"
        elif b"\n" in self.answer or _is_prose(self.answer) or len(self.logprobs) == self.max_tokens:
            self.verdict = "no short answer"
        elif sum(self.logprobs) < math.log(_SURE):
            self.verdict = "unsure"


class TrialPolicy:
    """Follows one thought. The same tokens and verdicts always give the same trials."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # Where each line break is a token, the first cannot tell that a paragraph ends.
        self._pause = b"\n\n" if len(vocabulary.encode_within("\n\n")) == 1 else b"\n"
        self._spent = self._last_at = 0
        self._gap = _SHORTEST_GAP
        self._ending = b""
        self._is_in_code = False

    def feed(self, token: int) -> None:
        piece = self._vocabulary.piece(token)
        self._is_in_code ^= (self._ending[-2:] + piece).count(_CODE_FENCE) % 2 == 1
        self._ending = (self._ending + piece)[-LOOK_BACK:]

    def trial_before(self, token: int, at: int, tokens_left: int) -> Trial | None:
        """The trial that is due if `token` makes a pause after `at` tokens of thought.

        It comes before that token, so that a thought can end as the model's own do, with no blank line.
        """
        piece = self._vocabulary.piece(token)
        if (
            not piece.endswith(self._pause)
            or self._is_in_code
            or b"`" in piece
            or at < self._last_at + self._gap
        ):
            return None
        last_words = piece.rstrip().decode(errors="ignore")
        cue = tuple(self._vocabulary.encode_within(last_words + _CUE, controls=False))
        room = min(int(_MAX_COST * at) - self._spent, tokens_left, MAX_TRIAL_TOKENS) - len(cue)
        if room < _USUAL_ANSWER:
            return None
        return Trial(self._vocabulary, at, last_words, cue, min(room, _LONGEST_ANSWER))

    def is_sure_after(self, trial: Trial) -> bool:
        self._spent += len(trial.tokens)
        self._last_at = trial.at
        self._gap = 2 * self._gap if trial.verdict == "no short answer" else _SHORTEST_GAP
        return trial.verdict == "sure"


def _is_prose(answer: bytes) -> bool:
    """A number, a formula or an option's letter is a whole answer. Words may only begin a longer one."""
    text = _LATEX_COMMAND.sub("", answer.decode(errors="ignore"))
    return bool(_WORD.search(re.split(r"\d", text)[0]))
