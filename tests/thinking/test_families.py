"""Protocols whose delimiters share their tokens with other markup, played token by token."""

import json

import pytest

from mlxserve.core.request import Tool
from mlxserve.output.assembler import ReplyAssembler
from mlxserve.output.grammar.compiler import GrammarCompiler
from mlxserve.output.grammar.matcher import Matchers
from mlxserve.output.tools.reader import ToolSyntax
from mlxserve.thinking.channels import Opening
from mlxserve.thinking.plan import Allowance
from mlxserve.thinking.processor import AnswerRules, ThinkingBudgetProcessor
from mlxserve.thinking.protocols import HARMONY, RECIPIENTS, XTML, BlockStyle
from support.harness import CITY
from support.scripted import FORMATS_BY_NAME, play, vocabulary_of

CONTROLS = (
    "<|start|>", "<|message|>", "<|eom|>", "<|channel|>", "<|end|>", "<|open|>", "<|close|>", "<|sep|>",
)  # fmt: skip
FORMAT_OF = {RECIPIENTS: FORMATS_BY_NAME["muse_spark"], XTML: FORMATS_BY_NAME["kimi_k3"]}
PARIS, ROME = ("search", {"city": "Paris"}), ("search", {"city": "Rome"})
NEXT, TO_USER = "<|eom|><|start|>assistant", RECIPIENTS.headers.answer
OPEN_ANSWER, CLOSE_ANSWER, CLOSE_MESSAGE = XTML.answer_markup
THOUGHT = " bala bale bali"


def message_to_tool(call):
    return f" to={call[0]}<|message|>" + FORMAT_OF[RECIPIENTS].write([call])


@pytest.fixture
def say(toy):
    def run(protocol, script, budget=100, *, may_call=False, limit=10_000):
        vocabulary = vocabulary_of(toy(controls=CONTROLS))
        calls = ToolSyntax(FORMAT_OF[protocol], [Tool("search", "", CITY)]) if may_call else None
        opening = Opening.OPEN if protocol.frame else Opening.UNOPENED
        machine = ThinkingBudgetProcessor(
            vocabulary, BlockStyle(protocol), opening, Allowance(budget, chosen=True), "", AnswerRules(calls)
        )
        reply = play(machine, vocabulary, script, limit, ReplyAssembler(may_call=may_call))
        reply.calls = [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
        reply.report = machine.report
        return reply

    return run


@pytest.mark.parametrize(("budget", "closes"), [(100, True), (3, False)])
def test_a_message_to_self_is_a_thought(say, budget, closes):
    reply = say(RECIPIENTS, [RECIPIENTS.start, THOUGHT, "<|eom|>" * closes, "The answer"], budget)
    assert (reply.reasoning, reply.report.tokens, reply.content) == (THOUGHT.strip(), 3, "The answer")
    assert reply.text == RECIPIENTS.start + THOUGHT + NEXT + TO_USER + "The answer"


def test_a_message_to_the_user_may_come_first(say):
    reply = say(RECIPIENTS, TO_USER + "The answer")
    assert (reply.reasoning, reply.content) == (None, "The answer")


def test_messages_to_tools_follow_a_cut(say):
    script = [RECIPIENTS.start, THOUGHT, TO_USER, "Wait", NEXT, message_to_tool(PARIS), NEXT]
    reply = say(RECIPIENTS, [*script, message_to_tool(ROME)], 3, may_call=True)
    assert (reply.report.tokens, reply.content, reply.calls) == (3, "Wait", [PARIS, ROME])


@pytest.mark.parametrize("protocol", [RECIPIENTS, XTML], ids=lambda protocol: protocol.name)
def test_a_thought_cannot_be_opened_again_after_a_cut(say, protocol):
    opener = "" if protocol.frame else protocol.start
    reply = say(protocol, [opener, THOUGHT, protocol.start, THOUGHT], 3, may_call=True)
    assert reply.report.tokens == 3 and protocol.start not in reply.text.partition(protocol.end)[2]


def test_a_header_that_names_a_tool_is_no_call_when_none_is_offered(say):
    reply = say(HARMONY, "<|channel|>analysis to=python<|message|>" + THOUGHT + "<|end|>The answer")
    assert (reply.reasoning, reply.content, reply.calls) == (THOUGHT.strip(), "The answer", [])


@pytest.mark.parametrize(("budget", "closes"), [(100, True), (3, False)])
def test_a_frame_stays_out_of_the_answer(say, budget, closes):
    reply = say(XTML, [THOUGHT, XTML.end * closes, "1 <2", CLOSE_ANSWER, CLOSE_MESSAGE], budget)
    assert (reply.reasoning, reply.report.tokens, reply.content) == (THOUGHT.strip(), 3, "1 <2")
    assert reply.text == THOUGHT + XTML.end + OPEN_ANSWER + "1 <2" + CLOSE_ANSWER + CLOSE_MESSAGE


def test_a_frame_that_the_limit_cuts_stays_out_too(say):
    script = [THOUGHT, "The answer", CLOSE_ANSWER]
    limit = 3 + len("think") + len("response") + 4 + 2 + 3
    reply = say(XTML, script, 3, limit=limit)
    assert reply.text.endswith("<|close|>re") and reply.content == "The answer"


@pytest.mark.parametrize("text", ["", "Wait"])
def test_calls_follow_the_frame(say, text):
    script = [THOUGHT, text, CLOSE_ANSWER, FORMAT_OF[XTML].write([PARIS, ROME]), CLOSE_MESSAGE]
    reply = say(XTML, script, 3, may_call=True)
    assert (reply.report.tokens, reply.content, reply.calls) == (3, text, [PARIS, ROME])


@pytest.mark.parametrize("may_call", [False, True])
def test_a_frame_cannot_be_closed_on_nothing_after_a_cut(say, may_call):
    reply = say(XTML, [THOUGHT, CLOSE_ANSWER * may_call, "<|close|>", "The answer"], 3, may_call=may_call)
    assert reply.content == "The answer"


@pytest.mark.parametrize(
    "arguments",
    [
        '<|open|>argument key="city" type="string"<|sep|>Paris<|close|>argument<|sep|>',
        '<|open|>json type="object"<|sep|>{"city": "Paris"}<|close|>json<|sep|>',
    ],
)
def test_an_element_holds_arguments_in_either_form(say, arguments):
    call = f'<|open|>call tool="search" index="2"<|sep|>{arguments}<|close|>call<|sep|>'
    script = [THOUGHT, CLOSE_ANSWER, f"<|open|>tools<|sep|>{call}<|close|>tools<|sep|>", CLOSE_MESSAGE]
    reply = say(XTML, script, 3, may_call=True)
    assert (reply.content, reply.calls) == ("", [PARIS])


@pytest.mark.parametrize("protocol", [RECIPIENTS, XTML], ids=lambda protocol: protocol.name)
def test_required_calls_are_written_as_the_family_writes_them(toy, protocol):
    vocabulary = vocabulary_of(toy(controls=CONTROLS))
    types = {"city": {"type": "string"}, "days": {"type": "integer"}, "hot": {"type": "boolean"}}
    calls = [("search", {"city": "Paris", "days": 2, "hot": True}), ROME]
    if protocol.frame:
        text = CLOSE_ANSWER + FORMAT_OF[XTML].write(calls) + CLOSE_MESSAGE
        assert 'key="days" type="number"' in text and 'key="hot" type="boolean"' in text
    else:
        text = NEXT.join(map(message_to_tool, calls))
    matchers, tool = Matchers(vocabulary), Tool("search", "", {"type": "object", "properties": types})
    compiler = GrammarCompiler(vocabulary, FORMAT_OF[protocol], matchers, protocol)
    matcher = matchers.start(compiler.compile(None, [tool], parallel=True, answer_header=""))
    tokens = vocabulary.encode(text)
    assert len(matcher.advance([], draft=tokens)) == len(tokens) + 1, "a draft is followed only while it fits"
