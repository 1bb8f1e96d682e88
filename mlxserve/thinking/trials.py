"""When to ask a thought for a trial answer, and whether that answer shows the model to be sure.

The rule was chosen on recorded thoughts. A shorter cue, trials at the ends of sentences and a second trial
all took more tokens. Measure again with `mlxserve bench --sweep` before changing it.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from mlxserve.models.vocabulary import Vocabulary

MAX_TRIAL_TOKENS = 40
"""A trial's cue and answer together."""
ALTERNATIVES = 5
"""How many of the likeliest tokens a trial reads at each position."""

_CUE = "\n\n**Final Answer**\n\\boxed{"
_LEAST_PROBABILITY = 0.999  # answers that the thought later gave up have reached 0.998
_MOST_FOR_A_LONGER_NUMBER = 0.02
_SHORTEST_ANSWER, _LONGEST_ANSWER = 3, 12
_MAX_COST = 0.15
_SHORTEST_GAP = 40
_GAP_SHARE = 1 / 8
"""The gap between trials grows with the thought, so that a long one pays little for them."""

_CODE_FENCE = re.compile(rb"```|~~~")
_MORE_OF_A_NUMBER = re.compile(rb"[\d.,/]")
_LATEX_COMMAND = re.compile(r"\\[A-Za-z]+")
_WORD = re.compile(r"[A-Za-z]{2,}|[^\W\d_A-Za-zα-ω]+")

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
    probability: float = 1.0
    verdict: Verdict | None = None

    @property
    def tokens(self) -> list[int]:
        return [*self.cue, *self.drawn]

    def read(self, logprobs: Sequence[tuple[int, float]]) -> None:
        """Take the likeliest token and then its alternatives, each with its log-probability."""
        (token, logprob), *alternatives = logprobs
        self.drawn.append(token)
        answer, piece = self.vocabulary.bytes_of(self.drawn), self.vocabulary.piece(token)
        is_closed = answer.count(b"}") > answer.count(b"{")
        text = _LATEX_COMMAND.sub("", answer.decode(errors="ignore"))
        # Many tokens begin with the closing brace and share its probability, so none of them is likely.
        self.probability *= 1 if is_closed and piece.startswith(b"}") else math.exp(logprob)
        if _is_prose(text.rpartition("}")[0] if is_closed else text):
            self.verdict = "no short answer"
        elif self.probability < _LEAST_PROBABILITY:
            self.verdict = "unsure"
        elif is_closed:
            is_whole = any(map(str.isalnum, text)) and not self._may_go_on(alternatives)
            self.verdict = "sure" if is_whole else "unsure"
        elif len(self.drawn) == self.max_tokens:
            self.verdict = "unsure"

    def _may_go_on(self, alternatives: Sequence[tuple[int, float]]) -> bool:
        """Whether the model hesitates to close the brace, as between 1 and 12."""
        piece = self.vocabulary.piece
        longer = (logprob for token, logprob in alternatives if _MORE_OF_A_NUMBER.match(piece(token)))
        return sum(map(math.exp, longer)) > _MOST_FOR_A_LONGER_NUMBER


class TrialPolicy:
    """Follows one thought. The same tokens and verdicts always give the same trials."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # Where each line break is a token, the first cannot tell that a paragraph ends.
        pieces = map(vocabulary.piece, vocabulary.encode_within("a\n\nb"))
        self._pause = b"\n\n" if b"\n\n" in pieces else b"\n"
        self._spent = 0
        self._gap = self._next_at = _SHORTEST_GAP
        self._ending = b""
        self._has_code = False

    def feed(self, token: int) -> None:
        self._ending = self._ending[-2:] + self._vocabulary.piece(token)
        self._has_code = self._has_code or bool(_CODE_FENCE.search(self._ending))

    def trial_before(self, token: int, at: int, tokens_left: int) -> Trial | None:
        """The trial that is due if `token` makes a pause after `at` tokens of thought.

        It comes before that token, so that a thought can end as the model's own do, with no blank line.
        A thought that has begun to write code gets no more trials.
        """
        piece = self._vocabulary.piece(token)
        if at < self._next_at or not piece.endswith(self._pause):
            return None
        if self._has_code or _CODE_FENCE.search(self._ending + piece):
            return None
        last_words = piece.rstrip().decode(errors="ignore")
        cue = tuple(self._vocabulary.encode_within(last_words + _CUE, controls=False))
        room = min(int(_MAX_COST * at) - self._spent, tokens_left, MAX_TRIAL_TOKENS) - len(cue)
        if room < _SHORTEST_ANSWER:
            return None
        return Trial(self._vocabulary, at, last_words, cue, min(room, _LONGEST_ANSWER))

    def record(self, trial: Trial) -> None:
        self._spent += len(trial.tokens)
        usual = max(_SHORTEST_GAP, int(_GAP_SHARE * trial.at))
        self._gap = max(usual, 2 * self._gap) if trial.verdict == "no short answer" else usual
        self._next_at = trial.at + self._gap


def _is_prose(answer: str) -> bool:
    """A number with its unit, a formula or an option's letter is whole. Words may begin a longer reply."""
    before_a_digit = re.split(r"\d", answer)[0]
    return "\n" in answer or bool(_WORD.search(before_a_digit)) or len(_WORD.findall(answer)) > 1
