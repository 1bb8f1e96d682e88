"""Budgets, calls, schemas and the next turn's cache hit, under small templates in each family's notation."""

import json
import shutil

import pytest

from mlxserve.output.tools.formats import FORMATS
from mlxserve.thinking.protocols import XTML
from support import toys
from support.harness import ANSWER, QUESTION, TOOLS, user

PARIS = ("get_weather", {"city": "Paris"})
CALL_IN = {tool_format.name: tool_format.write([PARIS]) for tool_format in FORMATS}
SIGN = {"type": "object", "properties": {"sign": {"enum": ["+"]}}, "required": ["sign"]}
SIGN["additionalProperties"] = False
THINKING = [b"<think>", *toys.REASONING, b".\n", b"</think>"]
END = toys.EOS.encode()

TO_RECIPIENTS = """<|start|>system<|message|>{{ reasoning_strength }}{{ tools | tojson if tools }}<|im_end|>
{%- for m in messages %}
{%- if m.reasoning_content %}<|start|>assistant to=self<|message|>{{ m.reasoning_content }}<|eom|>{% endif %}
{%- for c in m.tool_calls or [] %}<|start|>assistant to={{ c.function.name }}<|message|>
{{- '<atem:function_calls>' ~ c.function.arguments | tojson ~ '</atem:function_calls>' }}
{{- '<|im_end|>' if loop.last else '<|eom|>' }}
{%- else %}<|start|>{{ m.role ~ ' to=user' * (m.role == 'assistant') }}<|message|>{{ m.content }}<|im_end|>
{%- endfor %}{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""

IN_ELEMENTS = """{% macro element(tag, text) %}<|open|>{{ tag }}<|sep|>{{ text }}<|close|>{{ tag }}<|sep|>
{%- endmacro %}{{ tools | tojson if tools }}
{%- for m in messages %}[{{ m.role }}]
{%- if m.role == 'assistant' %}
{{- element('think', m.reasoning_content) if m.reasoning_content }}{{ element('response', m.content) }}
{%- for c in m.tool_calls or [] %}{{ element('tools', c.function | tojson) }}{% endfor %}
{%- else %}{{ m.content }}{% endif %}<|close|>message<|sep|><|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}[assistant]<|open|>{{ 'response' if thinking is false else 'think' }}<|sep|>
{%- endif %}"""


def recipients(toy, calls):
    """After a thought, the toy's first wish is another one."""
    turn, to_user = "<|start|>assistant", " to=user<|message|>"
    to_tool = " to=get_weather<|message|>" + CALL_IN["muse_spark"]
    chains = [
        [turn.encode(), *THINKING],
        [turn.encode(), to_tool.encode(), END] if calls else [turn.encode(), to_user.encode()],
        [to_user.encode(), *toys.ANSWER, END],
        [b"<|message|>", toys.ANSWER[0]],
    ]
    spelling = {"<think>": " to=self<|message|>", "</think>": "<|eom|>"}
    return toy("hybrid", chains, TO_RECIPIENTS, spelling, (turn, to_user, to_tool, "<|message|>"))


def elements(toy, calls):
    opening, closing, last = (markup.encode() for markup in XTML.answer_markup)
    call = CALL_IN["kimi_k3"]
    reply = [closing, call.encode()] if calls else [*toys.ANSWER, closing]
    controls = (*XTML.answer_markup, call, "<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>")
    spelling = {"<think>": XTML.start, "</think>": XTML.end}
    return toy("hybrid", [[*THINKING, opening, *reply, last, END]], IN_ELEMENTS, spelling, controls)


def think_tokens(toy, calls):
    spelling = {"<think>": "<|think:start|>", "</think>": "<|think:end|>"}
    template = toys.TEMPLATES["keeps"] + "{# <|tool_arg:start|> #}"
    for name, text in (spelling | {"<tool_call>": "<|tool_call:start|>"}).items():
        template = template.replace(name, text)
    call = CALL_IN["solar"]
    reply = [call.encode()] if calls else toys.ANSWER
    chain = [b"\n", *toys.REASONING, b".\n", b"</think>", b"\n\n", *reply, END]
    return toy("hybrid", [chain], template, spelling, (call,))


every_family = pytest.mark.parametrize("family", [recipients, elements, think_tokens])


@every_family
def test_capped_turns_are_exact_and_hit_the_cache(shared, toy, family):
    server, messages, earlier = shared(family(toy, calls=False), prewarm=False), list(QUESTION), None
    for budget in (9, 4):
        reply = server.chat(messages, thinking_budget=budget, max_tokens=60)
        assert (reply.reasoning_tokens, reply.content, reply.finish_reason) == (budget, ANSWER, "stop")
        assert not earlier or reply.cached == earlier.total_tokens - 1
        messages, earlier = [*messages, reply.message, user("And then?")], reply
    reply = server.chat(enable_thinking=False, max_tokens=60)
    assert (reply.reasoning, reply.content) == ("", ANSWER)


@every_family
def test_a_tool_loop_is_an_exact_hit(serve, toy, family):
    server, messages, earlier = serve(family(toy, calls=True), prewarm=False), list(QUESTION), None
    for _ in range(2):
        reply = server.chat(messages, tools=TOOLS, thinking_budget=6, max_tokens=60)
        assert (reply.reasoning_tokens, reply.calls, reply.content) == (6, [PARIS], None)
        assert not earlier or reply.cached == earlier.total_tokens - 1
        result = {"role": "tool", "tool_call_id": reply.message["tool_calls"][0]["id"], "content": "sunny"}
        messages, earlier = [*messages, reply.message, result], reply


@every_family
def test_schemas_and_required_calls_hold(shared, toy, family):
    server = shared(family(toy, calls=False), prewarm=False)
    answer_format = {"type": "json_schema", "json_schema": {"schema": SIGN}}
    tools = [{"type": "function", "function": {"name": "vote", "parameters": SIGN}}]
    for fields in ({"enable_thinking": False}, {"thinking_budget": 5}):
        called = server.chat(tools=tools, tool_choice="required", parallel_tool_calls=False, **fields)
        assert (called.calls, called.content) == ([("vote", {"sign": "+"})], None)
        reply = server.chat(response_format=answer_format, **fields)
        assert (reply.reasoning_tokens, reply.content) == (fields.get("thinking_budget", 0), '{"sign": "+"}')
    following = server.chat([*QUESTION, reply.message, user("Why?")], thinking_budget=1)
    assert following.cached == reply.total_tokens - 1


def test_calls_in_dsml_under_a_template_written_in_python(serve, toy, tmp_path):
    call = CALL_IN["deepseek_v32"]
    spelling = {toys.EOS: "<｜end▁of▁sentence｜>"}
    built = toy("plain", [[*THINKING, call.encode(), END]], "keeps", spelling, (call,))
    folder = shutil.copytree(built, tmp_path / "model")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template_type": "deepseek_v32"}))
    (folder / "chat_template.jinja").unlink()
    server = serve(folder, prewarm=False)
    first = server.chat(tools=TOOLS, thinking_budget=6, max_tokens=40)
    assert (first.reasoning_tokens, first.calls) == (6, [PARIS])
    result = {"role": "tool", "tool_call_id": first.message["tool_calls"][0]["id"], "content": "sunny"}
    second = server.chat([*QUESTION, first.message, result], tools=TOOLS, thinking_budget=6, max_tokens=40)
    assert (second.calls, second.cached) == ([PARIS], first.total_tokens - 1)
