"""Tool calls and structured output, on scripted streams and over HTTP."""

import json
import random
from functools import cache

import numpy as np
import pytest

from mlxserve.core.request import Tool
from mlxserve.output.assembler import ReplyAssembler
from mlxserve.output.grammar.compiler import GrammarCompiler
from mlxserve.output.grammar.matcher import Matchers, allowed_tokens
from mlxserve.output.tools.formats import JSON_TOOLS
from mlxserve.output.tools.reader import CallReader, ToolSyntax
from mlxserve.thinking.channels import Opening
from mlxserve.thinking.plan import Allowance
from mlxserve.thinking.processor import AnswerRules, ThinkingBudgetProcessor
from mlxserve.thinking.protocols import HARMONY, THINK, BlockStyle
from support import toys
from support.harness import ANSWER, CITY, QUESTION, TOOLS, deltas, first_thoughts
from support.scripted import FORMATS_BY_NAME, answer_to, play, vocabulary_of

WEATHER = Tool("get_weather", "", CITY)
PARIS = ("get_weather", {"city": "Paris"})
CALL = JSON_TOOLS.write([PARIS])
HARMONY_TOKENS = ("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", "analysis")
ANALYSIS, FINAL, NEXT = HARMONY.start, HARMONY.headers.answer, "<|end|><|start|>assistant"
every_format = pytest.mark.parametrize("name", FORMATS_BY_NAME)


@pytest.fixture
def say(toy):
    def run(script, budget=100, tool_format="json_tools", opening=Opening.OPEN, parallel=True):
        protocol = HARMONY if tool_format in ("harmony", None) else THINK
        vocabulary = vocabulary_of(toy(controls=HARMONY_TOKENS))
        reader = tool_format and ToolSyntax(FORMATS_BY_NAME[tool_format], [WEATHER])
        opening = Opening.UNOPENED if protocol is HARMONY and opening is Opening.OPEN else opening
        allowance = Allowance(budget, chosen=True)
        machine = ThinkingBudgetProcessor(
            vocabulary, BlockStyle(protocol), opening, allowance, "", AnswerRules(reader)
        )
        reply = play(
            machine, vocabulary, script, assembler=ReplyAssembler(may_call=bool(reader), parallel=parallel)
        )
        reply.calls = [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]
        reply.report = machine.report
        return reply

    return run


@pytest.mark.parametrize("name", [name for name in FORMATS_BY_NAME if name != "harmony"])
def test_every_format_reads_parallel_calls_after_text(say, name):
    calls = [PARIS, ("get_weather", {"city": "Zürich <b>"})]
    reply = say(f" bala</think>\n\nOne moment.\n{FORMATS_BY_NAME[name].write(calls)}", tool_format=name)
    assert (reply.reasoning, reply.content, reply.calls) == ("bala", "One moment.", calls)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gemma4", '<|tool_call>call:get_weather{city:<|"|>Paris<|"|>}<tool_call|>'),
        ("pythonic", "<|tool_call_start|>[get_weather(city='Paris')]<|tool_call_end|>"),
        ("llama3", '{"name": "get_weather", "parameters": {"city": "Paris"}}'),
    ],
)
def test_calls_as_models_spell_them(say, name, text):
    assert say(text, tool_format=name, opening=Opening.CLOSED).calls == [PARIS]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("json_tools", 'See <tool_call>{"name": "other", "argu</tool_call> there.\n'),
        ("json_tools", '<tool_call>{"name": "get_wea'),
        ("json_tools", '{"name": "get_weather", "arguments": {}} is how it is called.'),
        ("json_tools", '```json\n{"name": "get_weather", "arguments": {}}\n```\nCall it like so.'),
        ("json_tools", '{"name": "other", "arguments": {}}'),
        ("json_tools", '{"name": "get_weather"}'),
        ("json_tools", "```python\nprint(1)\n```"),
        ("glm47", "Use the <tool_call> tag to call tools, like so."),
        ("qwen3_coder", "It begins with <function=get_weather> and goes on."),
        ("qwen3_coder", "To call it, I write <function=get_weather>"),
        ("qwen3_coder", "As in\n```\n<function=get_weather>\n</function>\n```\nand so on."),
        ("llama3", '{"name": "get_weather", "born": 1815}'),
        ("llama3", '{"name": "Ada", "born": 1815}'),
    ],
)
def test_what_is_no_call_comes_back_as_text(say, name, text):
    reply = say(text, tool_format=name, opening=Opening.CLOSED)
    assert (reply.content, reply.calls) == (text, [])


@pytest.mark.parametrize("name", ["json_tools", "qwen3_coder", "mistral"])
@pytest.mark.parametrize("budget", [*range(3, 60, 7), 500])
def test_a_call_in_unclosed_thinking_is_a_call_wherever_the_budget_falls(say, name, budget):
    if name == "mistral":
        budget += len("[TOOL_CALLS]")  # its opener has no token here, and counts until it is whole
    script = f" bala bale{FORMATS_BY_NAME[name].write([PARIS])}"
    reply = say(script + toys.EOS, budget, name)
    assert (reply.text, reply.reasoning, reply.content, reply.calls) == (script, "bala bale", "", [PARIS])
    assert (reply.report.tokens, reply.report.ended_by) == (2, "model")


@pytest.mark.parametrize("budget", range(1, 7))
def test_a_mention_of_a_call_is_reasoning_and_the_budget_stays_exact(say, budget):
    reply = say(" bala<tool_call> bale bali balo bama bame", budget)
    assert (reply.report.tokens, reply.report.ended_by, reply.calls) == (budget, "budget", [])
    assert reply.reasoning.startswith("bala<tool_call>" if budget > 1 else "bala")


def test_an_unfinished_call_before_the_close_is_reasoning(say):
    reply = say(f'<tool_call>\n{{"name": "get_weather"</think>{CALL}')
    assert (reply.reasoning, reply.calls) == ('<tool_call>\n{"name": "get_weather"', [PARIS])


def test_a_late_closer_after_a_call_is_dropped_and_one_call_may_be_the_most(say):
    assert say(f" bala{CALL}\n</think>\n").content == ""
    assert say(f"</think>{CALL}{CALL}", parallel=False).calls == [PARIS]


@pytest.mark.parametrize("name", ["json_tools", "qwen3_coder", "mistral"])
@pytest.mark.parametrize("budget", [6, 500])
@pytest.mark.parametrize("sequel", [" would be wrong</think>No.", "\n</think>\n\nNo."])
def test_a_call_that_a_thought_only_considers_is_never_made(say, name, budget, sequel):
    call = FORMATS_BY_NAME[name].write([PARIS])
    reply = say(f" bala{call}{sequel}", budget + 12 * (name == "mistral"), name)
    assert not reply.calls and reply.reasoning.startswith(f"bala{call}") and reply.content.endswith("No.")


def test_a_call_in_a_thought_counts_if_another_follows_it_there(say):
    assert say(f" bala{CALL}\n{CALL}{toys.EOS}", 5).calls == [PARIS, PARIS]
    assert say(f" bala{CALL}</think>{CALL}{toys.EOS}").calls == [PARIS]
    assert say(f" bala{CALL}\n</think>\n{toys.EOS}", 5).calls == [PARIS]


@pytest.mark.parametrize("sequel", [f"\n{CALL} bala", "\n<tool_call> bala"])
def test_several_calls_in_a_thought_that_goes_on_are_not_made(say, sequel):
    reply = say(f" bala{CALL}{sequel}" + " bale" * 300, 250)
    assert (reply.calls, reply.report.tokens, reply.report.ended_by) == ([], 250, "budget")


def test_a_sloppy_call_that_ends_the_turn_inside_a_thought_is_made(say):
    assert say(f" bala{CALL.replace('}}', '}')}{toys.EOS}").calls == [PARIS]
    call = FORMATS_BY_NAME["qwen3_coder"].write([PARIS]).removeprefix("<tool_call>")
    assert say(f" bala{call}{toys.EOS}", tool_format="qwen3_coder").calls == [PARIS]


def test_a_loop_of_openers_is_not_read_again_for_each(say, monkeypatch):
    fed, feed = [], CallReader.feed
    monkeypatch.setattr(CallReader, "feed", lambda reader, text: fed.append(len(text)) or feed(reader, text))
    loop = "<tool_call>\n<function=get_weather>\n<parameter=city>\nhm " * 100
    assert say(f"{loop}</think>No.", 10**5, "qwen3_coder").reasoning == loop.strip()
    assert sum(fed) < 2 * len(loop)


def test_harmony_channels(say):
    reply = say(f"{ANALYSIS} bala bale<|end|>{FINAL}The answer", tool_format="harmony")
    assert reply.text == f"{ANALYSIS} bala bale{NEXT}{FINAL}The answer"
    assert (reply.reasoning, reply.content, reply.report.tokens) == ("bala bale", "The answer", 2)
    assert say(f"{FINAL}The answer", tool_format=None).content == "The answer"


def test_harmony_is_cut_into_the_final_channel(say):
    reply = say(f"{ANALYSIS} bala bale{toys.EOS}The answer", 2, tool_format=None)
    assert reply.text == f"{ANALYSIS} bala bale{NEXT}{FINAL}The answer"
    assert (reply.reasoning, reply.content, reply.report.ended_by) == ("bala bale", "The answer", "budget")


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>",
        " to=functions.get_weather<|channel|>commentary json<|message|>",
    ],
)
def test_harmony_may_call_after_a_cut_but_not_think_again(say, header):
    preamble = f"<|channel|>analysiscommentary<|message|>One moment.{NEXT}"  # the mask skips "analysis"
    reply = say(f'{ANALYSIS} bala{preamble}{header}{{"city": "Paris"}}', 1, "harmony")
    assert (reply.reasoning, reply.content, reply.calls) == ("bala", "One moment.", [PARIS])
    assert reply.text.count("analysis") == 1


matchers_of = cache(Matchers)


@every_format
def test_any_path_through_a_required_calls_grammar_reads_back(toy, name):
    properties = {"unit": {"type": "string", "enum": ["C", "F"]}, "hot": {"type": "boolean"}}
    tool = Tool("set", "", {"type": "object", "properties": properties, "required": ["unit", "hot"]})
    vocabulary, chance = vocabulary_of(toy(controls=HARMONY_TOKENS)), random.Random(0)
    matchers = matchers_of(vocabulary)
    compiler = GrammarCompiler(vocabulary, FORMATS_BY_NAME[name], matchers)

    def allowed(mask):
        return np.flatnonzero(allowed_tokens(mask, len(vocabulary))).tolist()

    for _ in range(5):
        matcher = matchers.start(compiler.compile(None, [tool], parallel=False, answer_header=""))
        mask, text = matcher.first_mask, b""
        while (token := chance.choice(allowed(mask))) not in vocabulary.stop_tokens:
            [mask] = matcher.advance([token])
            text += vocabulary.piece(token)
        reply = answer_to(text.decode(), FORMATS_BY_NAME[name], [tool, WEATHER])
        [call] = reply.tool_calls
        assert not reply.content
        assert call.arguments_object["unit"] in "CF" and call.arguments_object["hot"] in (True, False)

    matcher = matchers.start(compiler.compile(None, [tool, WEATHER], parallel=False, answer_header=""))
    call = vocabulary.encode(FORMATS_BY_NAME[name].write([("get_weather", {"city": "a < b"})]))
    masks = matcher.advance([], draft=call)
    assert all(token in allowed(mask) for token, mask in zip(call, masks[:-1], strict=True))
    assert vocabulary.stop_tokens <= set(allowed(masks[-1]))
    assert matcher.advance([], draft=[call[0], 7, *call[1:]]) == masks[:2], (
        "a draft is followed only while it fits"
    )
    assert matcher.advance(call) == masks[-1:]


@pytest.mark.parametrize("arch", ["plain", "hybrid"])
def test_a_tool_loop_is_an_exact_hit(serve, toy, arch):
    server, messages, earlier = serve(toy(arch, "caller", "drops"), prewarm=False), list(QUESTION), None
    for _ in range(3):
        reply = server.chat(messages, tools=TOOLS, thinking_budget=6)
        assert (reply.calls, reply.finish_reason, reply.content) == ([PARIS], "tool_calls", None)
        assert not earlier or reply.cached == earlier.total_tokens - 1
        [call] = reply.message["tool_calls"]
        call["function"]["arguments"] = '{"city":"Paris"}'
        messages += [reply.message, {"role": "tool", "tool_call_id": call["id"], "content": "sunny"}]
        earlier = reply


def test_streamed_calls_and_the_choice_of_none(serve, toy):
    server = serve(toy("plain", "caller"))
    chunks = list(server.stream(tools=TOOLS, thinking_budget=6))
    first, *pieces = (call for [call] in deltas(chunks, "tool_calls"))
    assert (first["index"], first["function"]) == (0, {"name": "get_weather", "arguments": ""})
    assert json.loads("".join(piece["function"]["arguments"] for piece in pieces)) == PARIS[1]
    assert not deltas(chunks, "content")
    reply = server.chat(tools=TOOLS, tool_choice="none", thinking_budget=6, max_tokens=20)
    assert not reply.calls and "<tool_call>" not in reply.content and reply.cached == reply.prompt_tokens - 1


@pytest.mark.parametrize("template", ["keeps", "unopened"])
@pytest.mark.parametrize(
    "fields", [{"thinking_budget": 8}, {}, {"enable_thinking": False}, {"max_tokens": 60}]
)
def test_a_grammar_starts_when_thinking_ends_by_any_cause(serve, toy, template, fields):
    server = serve(toy("plain", "thinker", template))
    schema = {"type": "object", "properties": {"sign": {"enum": ["+", "-"]}}, "required": ["sign"]}
    schema["additionalProperties"] = False
    reply = server.chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}}, **fields)
    assert reply.content in ('{"sign": "+"}', '{"sign": "-"}')
    assert reply.reasoning.startswith(first_thoughts(5)[0]) != ("enable_thinking" in fields)
    if "max_tokens" not in fields:
        tools = [*TOOLS, {"type": "function", "function": {"name": "vote", "parameters": schema}}]
        named = server.chat(
            tools=tools, tool_choice={"type": "function", "function": {"name": "vote"}}, **fields
        )
        assert [name for name, _ in named.calls] == ["vote"]


def test_bad_schemas_and_choices_are_refused(thinker):
    for fields in (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "wibble"}}}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/nowhere"}}}},
        {"response_format": {"type": "json_schema"}},
        {"tools": TOOLS, "tool_choice": {"function": {"name": "absent"}}},
        {"tool_choice": "required"},
    ):
        response = thinker.post(stream=True, **fields)
        assert (response.status_code, response.json()["error"]["param"]) == (400, list(fields)[-1])
    assert thinker.chat(tools=TOOLS, thinking_budget=0).content == ANSWER


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", "<tool_call>\n<function=get_weather> is what"),
        ("glm47", "<tool_call>get_weather is what"),
        ("json_tools", "<tool_call>" + " \n" * 50),
        ("json_tools", '<tool_call>{"name": "get_weather", and'),
    ],
)
def test_what_only_begins_like_a_call_does_not_escape_the_budget(say, name, text):
    reply = say(text + " bala" * 200, 60, name)
    assert (reply.report.tokens, reply.report.ended_by, reply.calls) == (60, "budget", [])


def test_nothing_around_a_good_call_is_lost(say):
    one = FORMATS_BY_NAME["qwen3_coder"].write([PARIS])
    doubled = one.removesuffix("</tool_call>") + one.removeprefix("<tool_call>")
    assert say(f"</think>{doubled}", tool_format="qwen3_coder").calls == [PARIS, PARIS]
    reply = say(f"</think>{FORMATS_BY_NAME['mistral'].write([PARIS])} Done.", tool_format="mistral")
    assert (reply.calls, reply.content) == ([PARIS], "Done.")
    reply = say(f"</think>Use <tool_call> tags. {CALL}")
    assert (reply.calls, reply.content) == ([PARIS], "Use <tool_call> tags.")


def test_a_block_after_a_call_is_capped_too(say):
    reply = say(f" bala</think>{CALL}<think>" + " bale" * 9, 5)
    assert (reply.report.tokens, reply.calls) == (5, [PARIS])


def test_a_tool_loop_with_thinking_off_is_an_exact_hit(serve, toy):
    server, fields = serve(toy("hybrid", "caller", "drops")), {"tools": TOOLS, "enable_thinking": False}
    first = server.chat(**fields)
    second = server.chat([*QUESTION, first.message, {"role": "tool", "content": "sunny"}], **fields)
    assert second.cached == first.total_tokens - 1
