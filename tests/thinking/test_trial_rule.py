"""When a trial is due, and what its answer shows."""

import math

import pytest

from mlxserve.thinking.trials import Trial, TrialPolicy
from support.scripted import Pieces


class Words(Pieces):
    """A cue takes eight tokens, as in real vocabularies."""

    def token(self, text):
        return self.split(text.encode(), [])[0]

    def bytes_of(self, tokens):
        return b"".join(map(self.piece, tokens))

    def encode_within(self, text, controls=True):
        return [0] * 8 if "boxed" in text else [self.token("\n\n")]


def answer(trial, *positions):
    """A position is a certain text, or the probability of each text, with the likeliest first."""
    for odds in positions:
        odds = {odds: 1} if isinstance(odds, str) else odds
        logprobs = [(trial.vocabulary.token(text), math.log(chance)) for text, chance in odds.items()]
        if not trial.verdict:
            trial.read([logprobs[0], *logprobs])
    return trial.verdict


@pytest.mark.parametrize(
    ("positions", "verdict"),
    [
        (["17", "76", "}"], "sure"),
        (["4", {"}\n\n": 0.5, "}\n": 0.3, "}": 0.2}], "sure"),
        (["\\frac", "{", "1", "}{", "2", "}}"], "sure"),
        (["\\text", "{(", "B", ")}", "}"], "sure"),
        (["3", " \\text", "{", " days", "}}"], "sure"),
        ([{"4": 0.995}, "}"], "unsure"),
        (["1", {"}": 0.6, "2": 0.4}], "unsure"),
        (["1", {"5}": 0.6}], "unsure"),
        (["...", "}"], "unsure"),
        (["\\text", "{}", "}"], "unsure"),
        (["1"] * 12, "unsure"),
        (["Yes", "}"], "no short answer"),
        (["是", "}"], "no short answer"),
        (["1", ". Use", " salt", "}"], "no short answer"),
        (["1", "\n", "}"], "no short answer"),
    ],
)
def test_the_verdict(positions, verdict):
    assert answer(Trial(Words(), 100, "", (), 12), *positions) == verdict


def trials_in(texts, *positions):
    words, trials = Words(), []
    policy = TrialPolicy(words)
    for at, token in enumerate(map(words.token, texts)):
        if trial := policy.trial_before(token, at, 10**6):
            answer(trial, *positions)
            policy.record(trial)
            trials.append(trial)
            assert sum(len(each.tokens) for each in trials) <= 0.15 * at
        policy.feed(token)
    return trials


PARAGRAPH = [" word"] * 9 + [".\n\n"]


@pytest.mark.parametrize(("positions", "most"), [([{"4": 0.5}], 0.04), (["1"] * 12, 0.08), (["Well"], 0.01)])
def test_trials_that_lead_nowhere_thin_out(positions, most):
    trials = trials_in(PARAGRAPH * 800, *positions)
    assert 0 < sum(len(trial.tokens) for trial in trials) <= most * 8000
    assert {trial.last_words for trial in trials} == {"."}


@pytest.mark.parametrize("fence", [["```"], ["``", "`python"], ["~~~"], ["``", "`\n\n"]])
def test_code_ends_the_trials(fence):
    assert len(trials_in(PARAGRAPH * 8 + [" word"] * 90 + fence + PARAGRAPH * 50, {"4": 0.5})) == 1
