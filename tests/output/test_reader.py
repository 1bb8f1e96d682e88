"""Tool calls arrive as the model wrote them."""

import json
import random
import shutil

import pytest
from mlx_lm.utils import load_tokenizer

from mlxserve.chat.render.template import ChatTemplate
from mlxserve.config.settings import Settings
from mlxserve.core.events import ArgumentsDelta, CallStarted
from mlxserve.core.request import Tool
from mlxserve.models.vocabulary import Vocabulary
from mlxserve.output.tools.formats import ToolFormat, find_format
from support.harness import trial_size
from support.round_trip import as_json, calls_of, random_calls
from support.scripted import FORMATS_BY_NAME, answer_to

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
QWEN = "<tool_call>\n<function=act>\n<parameter=x>\n{}\n</parameter>\n</function>\n</tool_call>"


def read(text, name="qwen3_coder", schema=STRING, **options):
    tool = Tool("act", "", {"type": "object", "properties": {"x": schema}})
    return answer_to(text, FORMATS_BY_NAME[name], [tool], **options)


def in_gemmas_notation(value, quote):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{in_gemmas_notation(each, quote)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(in_gemmas_notation(each, quote) for each in value) + "]"
    return quote + value + quote if isinstance(value, str) else json.dumps(value)


def as_the_family_writes(tool_format, calls):
    if quote := tool_format.string_quote:
        bodies = [f"call:{name}{in_gemmas_notation(arguments, quote)}" for name, arguments in calls]
        return tool_format.start + tool_format.joiner.join(bodies) + tool_format.end
    if tool_format.is_python:
        bodies = [f"{name}({', '.join(f'{k}={v!r}' for k, v in each.items())})" for name, each in calls]
        return f"{tool_format.start}[{', '.join(bodies)}]{tool_format.end}"
    return tool_format.write(calls)


@pytest.mark.parametrize("name", FORMATS_BY_NAME)
def test_any_arguments_split_anywhere_are_read_back(name):
    tool_format = FORMATS_BY_NAME[name]
    for seed in range(trial_size(80, 3000)):
        tools, calls = random_calls(chance := random.Random(seed), tool_format)
        reply = answer_to(text := as_the_family_writes(tool_format, calls), tool_format, tools, chance)
        assert (calls_of(reply), reply.content) == (as_json(calls), ""), (seed, text)


@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        (INTEGER, "30.0", 30),
        (INTEGER, " 5 ", 5),
        (INTEGER, "5.5", "5.5"),
        (INTEGER, "ten", "ten"),
        (INTEGER, "007", "007"),
        (INTEGER, "null", "null"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': (1, None)}", {"a": [1, None]}),
        ({"type": "object"}, '{"a": ', '{"a": '),
        ({"type": "array"}, '{"a": 1}', '{"a": 1}'),
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"type": "integer", "nullable": True}, "None", None),
        (STRING, "null", "null"),
        (STRING, '"quoted"', '"quoted"'),
        ({"anyOf": [STRING, NULL]}, "NULL", "NULL"),
        ({"anyOf": [STRING, NULL]}, " null", " null"),
        ({"anyOf": [STRING, NULL]}, "null", None),
        ({"anyOf": [STRING, INTEGER]}, "5", 5),
        ({"$ref": "#/properties/x"}, "[1]", [1]),
        (True, "[1] and more", "[1] and more"),
        (True, "(1)", "(1)"),
        ({"anyOf": [{"anyOf": [{"not": {}}, STRING]}, NULL]}, "90210", "90210"),
        ({"anyOf": [{"enum": ["None", "Low"]}, NULL]}, "None", "None"),
    ],
)
def test_the_schema_decides_a_bare_values_type(schema, written, meant):
    assert calls_of(read(QWEN.format(written), schema=schema)) == as_json([("act", {"x": meant})])


def test_a_number_keeps_its_digits():
    [call] = read(QWEN.format("0.10000000000000000001"), schema={"type": "number"}).tool_calls
    assert call.arguments == '{"x": 0.10000000000000000001}'


@pytest.mark.parametrize(("mark", "meant"), [("true", "5"), ("false", 5)])
def test_deepseeks_mark_decides_where_the_schema_does_not(mark, meant):
    text = FORMATS_BY_NAME["deepseek_v32"].write([("act", {"x": "5"})]).replace("true", mark)
    assert calls_of(read(text, "deepseek_v32", {})) == as_json([("act", {"x": meant})])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", "<function=act>\n<parameter=x>\non\n</parameter>\n</function>"),
        ("qwen3_coder", "<function=act><parameter=x>on</parameter></function>\n</tool_call>"),
        ("qwen3_coder", '<tool_call>{"name": "act", "arguments": {"x": "on"}}</tool_call>'),
        ("qwen3_coder", '```json\n{"name": "act", "arguments": {"x": "on"}}\n```\n'),
        ("json_tools", '{\n  "name": "act",\n  "arguments": {\n    "x": "on"\n  }\n}'),
        ("json_tools", '<tool_call>{"arguments": {"x": "on"}, "name": "act"}</tool_call>'),
        ("json_tools", '<tool_call>{"name": "act", "arguments": "{\\"x\\": \\"on\\"}"}</tool_call>'),
        ("llama3", '{"type": "function", "function": {"name": "act", "parameters": {"x": "on"}}}'),
        ("glm47", "<tool_call>act\n<arg_key>x</arg_key>\n<arg_value>on</arg_value>\n</tool_call>"),
        ("mistral", '[TOOL_CALLS]act[CALL_ID]k3Tq9ZxA1[ARGS]{"x": "on"}'),
        ("mistral", '[TOOL_CALLS] [{"name": "act", "arguments": {"x": "on"}, "id": "k3Tq9ZxA1"}]'),
        ("mistral", '[TOOL_CALLS]act{"x": "on"}'),
        (
            "json_tools",
            '<tool_call>{"n": 0, "name": "act", "arguments": {"x": "on"}, "why": [1]}</tool_call>',
        ),
        ("json_tools", '<tool_call>{"name": "act", "arguments": {"x": "on"}}}\n</tool_call>'),
        ("json_tools", "<tool_call>{'name': 'act', 'arguments': {'x': 'on'}}</tool_call>"),
        ("pythonic", '<|tool_call_start|>[act(x="o\\x6e",)]<|tool_call_end|>'),
        (
            "kimi_k2",
            FORMATS_BY_NAME["kimi_k2"].write([("act", {"x": "on"})]).replace("functions.act:0", "act:17"),
        ),
    ],
)
def test_what_models_really_write(name, text, caplog):
    reply = read(text, name)
    assert (calls_of(reply), reply.content, caplog.text) == (as_json([("act", {"x": "on"})]), "", "")


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        (
            "json_tools",
            '<tool_call>{"name": "act", "arguments": {"x": "a "b" c"}}</tool_call>',
            '{"x": "a "b" c"}',
        ),
        (
            "json_tools",
            '<tool_call>{"name": "act", "arguments": {"x": "a"} b"}}</tool_call>',
            '{"x": "a"} b"}',
        ),
        ("json_tools", '<tool_call>{"name": "act", "arguments": {"x": "\\d"}}</tool_call>', '{"x": "\\d"}'),
        ("json_tools", '<tool_call>{"name": "act", "arguments": {"x": "a"}\n</tool_call>', '{"x": "a"}'),
        ("json_tools", '<tool_call>{"name": "act", "arguments": [1]}</tool_call>', "[1]"),
        ("json_tools", '<tool_call>{"name": "act", "arguments": {"x": "half a fi', '{"x": "half a fi'),
        ("qwen3_coder", QWEN.format("on").replace("</parameter>\n", ""), '{"x": "on"}'),
        ("qwen3_coder", "<tool_call>\n<function=act>\nx is on\n</function>\n</tool_call>", "x is on"),
        ("json_tools", '<tool_call>{"name": "act", "x": "on"}</tool_call>', '{"x": "on"}'),
        ("glm47", "<tool_call>act(x='on')</tool_call>", "(x='on')"),
        ("gemma4", '<|tool_call>call:act(x="on")<tool_call|>', '(x="on")'),
        ("pythonic", "<|tool_call_start|>[act('on')]<|tool_call_end|>", "('on')]"),
        ("glm47", "<tool_call>act<arg_key>x</arg_key><arg_value>half a fi", '{"x": "half a fi'),
    ],
)
def test_a_malformed_call_is_still_a_call(name, text, arguments, caplog):
    reply = read(text, name)
    assert ([(call.name, call.arguments) for call in reply.tool_calls], reply.content) == (
        [("act", arguments)],
        "",
    )
    assert "malformed call to act" in caplog.text


@pytest.mark.parametrize("name", ["json_tools", "deepseek", "kimi_k2"])
def test_a_good_call_after_a_malformed_one_is_read(name):
    text = FORMATS_BY_NAME[name].write([("act", {"x": "a'b"}), ("act", {"x": "c"})]).replace("'", '"')
    assert [call.arguments for call in read(text, name).tool_calls] == ['{"x": "a"b"}', '{"x": "c"}']


def test_calls_that_a_value_quotes_are_not_made():
    call = FORMATS_BY_NAME["json_tools"].write([("act", {"x": "rm"})])
    calls = [("act", {"x": f"As in:\n{call}\n{call}\n"})]
    assert calls_of(read(FORMATS_BY_NAME["glm47"].write(calls), "glm47")) == as_json(calls)


@pytest.mark.parametrize("name", FORMATS_BY_NAME)
def test_arguments_stream_and_a_cut_call_is_not_closed(name, caplog):
    text = as_the_family_writes(FORMATS_BY_NAME[name], [("act", {"x": "line\n" * 99})])
    reply = read(text, name, {"anyOf": [STRING, NULL]}, limit=len(text.encode()) - 200)
    started, *pieces = reply.deltas
    assert isinstance(started, CallStarted) and all(isinstance(piece, ArgumentsDelta) for piece in pieces)
    assert len(pieces) > 200 and not reply.tool_calls[0].is_whole and not caplog.text


def test_a_template_written_in_python_shows_its_format(toy, tmp_path):
    folder = shutil.copytree(toy(), tmp_path / "model")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template_type": "deepseek_v32"}))
    (folder / "chat_template.jinja").unlink()
    tokenizer = load_tokenizer(folder)
    assert ChatTemplate(tokenizer, Vocabulary.of(tokenizer), Settings()).tool_format.name == "deepseek_v32"


def test_a_format_with_no_row_is_read_by_mlx_lm():
    tool_format = find_format("", "minicpm5")
    call = '"act"><param name="x">on</param>'
    reply = answer_to(tool_format.start + call + tool_format.end, tool_format, [Tool("act", "", {})])
    assert calls_of(reply) == as_json([("act", {"x": "on"})])


def test_a_format_with_no_row_and_no_end_delimiter_runs_to_the_end_of_the_turn():
    tool_format = ToolFormat("new", "[TOOL_CALLS]", "", parser_name="mistral")
    reply = answer_to('[TOOL_CALLS]act[ARGS]{"x": "on"}', tool_format, [Tool("act", "", {})])
    assert calls_of(reply) == as_json([("act", {"x": "on"})])


def test_deepseek_v4s_calls_are_not_taken_for_v32s():
    shown = '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="act">'
    assert find_format(shown, None).end == "</｜DSML｜tool_calls>"
