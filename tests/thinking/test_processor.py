"""The state machine alone, on scripted and on seeded random token streams."""

import gc
import random
import weakref
from unittest import mock

import mlx_lm
import pytest
from mlx_lm.utils import load_tokenizer

from mlxserve import InvalidThinkingBudget, cap_thinking
from mlxserve.models.vocabulary import Vocabulary
from mlxserve.output.stops import StopMatcher
from mlxserve.thinking.channels import Opening
from mlxserve.thinking.plan import Allowance
from mlxserve.thinking.processor import ThinkingBudgetProcessor
from mlxserve.thinking.protocols import THINK, BlockStyle, ReasoningProtocol
from support import toys
from support.harness import ANSWER, QUESTION, first_thoughts
from support.scripted import play, vocabulary_of

SPELLED = ReasoningProtocol("spelled out", "<muse>", "</muse>")


@pytest.fixture
def vocabulary(toy):
    return vocabulary_of(toy())


def processor(vocabulary, budget=None, protocol=THINK, opening=Opening.OPEN, limit=None, message=""):
    allowance = Allowance(budget, chosen=True, max_tokens=limit)
    return ThinkingBudgetProcessor(vocabulary, BlockStyle(protocol), opening, allowance, message)


@pytest.mark.parametrize("protocol", [THINK, SPELLED], ids=lambda protocol: protocol.name)
@pytest.mark.parametrize("seed", range(8))
def test_whatever_a_model_says_the_budget_holds_and_an_answer_follows(vocabulary, protocol, seed):
    chance = random.Random(seed)
    phrases = [protocol.start, protocol.end, toys.EOS, "\n", " ", " bala", "🤔", "→", "<", "</", "x", "."]
    for _ in range(150):
        budget, message = chance.randrange(20), chance.choice(["", "Time is up."])
        opening = chance.choice([Opening.OPEN, Opening.UNOPENED])
        with pytest.raises(InvalidThinkingBudget) as refusal:
            processor(vocabulary, budget, protocol, opening, 1, message)
        limit = int(str(refusal.value).split(">= ")[1].split(".")[0])
        machine = processor(vocabulary, budget, protocol, opening, limit, message)
        weights = [1, chance.choice([0, 1]), 1, *[3] * 9]
        script = (protocol.start if opening is Opening.UNOPENED else "") + "".join(
            chance.choices(phrases, weights, k=80)
        )
        reply = play(machine, vocabulary, script, limit=limit)
        assert machine.reasoning_tokens <= budget + 3
        assert machine.ended_by is not None
        assert reply.content.strip(), script
        assert reply.reasoning == reply.reasoning.strip()


def test_a_delimiter_of_several_tokens_is_not_counted(vocabulary):
    machine = processor(vocabulary, 50, SPELLED)
    reply = play(machine, vocabulary, " bala bale</muse>\n\nThe answer")
    assert (reply.reasoning, reply.content) == ("bala bale", "The answer")
    assert (machine.reasoning_tokens, machine.ended_by) == (2, "model")


def test_a_half_written_delimiter_is_finished_not_doubled(vocabulary):
    machine = processor(vocabulary, 3, SPELLED, message="Unused.")
    reply = play(machine, vocabulary, [" bala", "</", "The answer"])
    assert reply.text == " bala</muse>The answer"
    assert (reply.reasoning, machine.reasoning_tokens) == ("bala", 1)


@pytest.mark.parametrize("protocol", [THINK, SPELLED], ids=lambda protocol: protocol.name)
def test_a_redundant_opener_is_dropped_and_a_quoted_delimiter_is_text(vocabulary, protocol):
    machine = processor(vocabulary, 50, protocol)
    answer = f"Use {protocol.start} and {protocol.end}."
    reply = play(machine, vocabulary, [protocol.start, " bala", protocol.end, answer])
    assert (reply.reasoning, reply.content, machine.reasoning_tokens) == ("bala", answer, 1)


def test_a_turn_cannot_end_inside_the_block_or_straight_after_it(vocabulary):
    machine = processor(vocabulary, 50)
    reply = play(machine, vocabulary, f" bala{toys.EOS}{toys.EOS}The{toys.EOS}")
    assert reply.text == " bala\n</think>The"


def test_with_no_cap_the_model_is_left_alone(vocabulary):
    machine = processor(vocabulary)
    assert play(machine, vocabulary, f" bala{toys.EOS}").text == " bala"
    assert machine.ended_by is None


def test_a_block_that_the_budget_closed_cannot_reopen(vocabulary):
    assert play(processor(vocabulary, 1), vocabulary, " bala<think>The").text == " bala\n</think>The"


def test_the_budget_spans_every_block_of_a_reply(vocabulary):
    machine = processor(vocabulary, 3)
    reply = play(machine, vocabulary, " bala bale</think><think> baliThe")
    assert (machine.reasoning_tokens, machine.ended_by) == (3, "budget")
    assert reply.text.count("</think>") == 2


@pytest.mark.parametrize("seed", range(5))
def test_stops_do_not_depend_on_how_text_is_split(seed):
    chance = random.Random(seed)
    for _ in range(300):
        text = "".join(chance.choices("ab", k=12))
        stops = ["".join(chance.choices("ab", k=chance.randint(2, 6))) for _ in range(2)]
        whole, parts = StopMatcher(stops), StopMatcher(stops)
        cuts = [0, *sorted(chance.sample(range(12), 4)), 12]
        joined = "".join(parts.feed(text[cuts[i] : cuts[i + 1]]) for i in range(5)) + parts.flush()
        assert (joined, parts.matched) == (whole.feed(text) + whole.flush(), whole.matched)


@pytest.mark.parametrize("budget", [0, 5, 18])
def test_a_library_user_caps_mlx_lm(toy, budget):
    model, tokenizer = mlx_lm.load(str(toy()))
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
    cap = cap_thinking(tokenizer, prompt, budget, max_tokens=64)
    text = mlx_lm.generate(model, tokenizer, prompt, max_tokens=64, logits_processors=[cap])
    assert text == f"{first_thoughts(budget)[0]}\n</think>\n\n{ANSWER}"
    with pytest.raises(ValueError, match="one reply"):
        mlx_lm.generate(model, tokenizer, prompt, logits_processors=[cap])
    with pytest.raises(InvalidThinkingBudget, match="max_tokens >= "):
        cap_thinking(tokenizer, prompt, 64, max_tokens=64)


def test_a_tokenizer_is_probed_once_and_not_kept_alive(small_toy):
    tokenizer = load_tokenizer(small_toy())
    with mock.patch.object(Vocabulary, "of", wraps=Vocabulary.of) as set_up:
        for budget in (1, 2):
            assert cap_thinking(tokenizer, "<think>\n", budget).report.budget == budget
        assert set_up.call_count == 1
        tokenizer.chat_template = toys.TEMPLATES["unopened"]
        cap_thinking(tokenizer, "<think>\n", 1)
        tokenizer.add_eos_token("<bos>")
        cap_thinking(tokenizer, "<think>\n", 1)
        assert set_up.call_count == 3
    references = [weakref.ref(tokenizer), weakref.ref(tokenizer._tokenizer)]
    del tokenizer, set_up
    gc.collect()
    assert [reference() for reference in references] == [None, None]
