"""Bodies that are as large or as wrong as they can be, and words of the refusal that each must get."""

import json

from support.generated import nested
from support.harness import QUESTION, user

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
TOO_LONG = "prompt is too long"


def tool(number, **parameters):
    return {"type": "function", "function": {"name": f"f{number}", "parameters": parameters}}


def schema(**keywords):
    return {"response_format": {"type": "json_schema", "schema": keywords}}


def past_a_limit(context):
    """Each is a name, a path, the fields of a body and the words."""
    many = 200_000
    for path in (CHAT, MESSAGES, RESPONSES, "/api/chat"):
        yield f"hosted tools, {path}", path, {"tools": [{"type": "x"}] * many}, "the limit is 1024"
        field = "input" if path == RESPONSES else "messages"
        yield f"messages, {path}", path, {field: [user("")] * 100_000}, "the limit is 5000"
    group = {"type": "namespace", "name": "n", "tools": [{"name": "f"}] * 1000}
    yield "tools in namespaces", RESPONSES, {"tools": [group] * 200}, "the limit is 1024"
    allowed = {"type": "allowed_tools", "tools": [{"name": "f"}] * many}
    yield "allowed tools", CHAT, {"tools": [tool(0)], "tool_choice": allowed}, "the limit is 1024"
    named = group | {"name": "n" * 500_000}
    yield "a namespace's name", RESPONSES, {"tools": [named]}, "at most 256"
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f" * 100_000}}]}
    results = [{"role": "tool", "content": ""}] * 4000
    yield "a call's name", CHAT, {"messages": [*QUESTION, call, *results]}, "the limit is 1024"
    special = {"chat_template_kwargs": {"eos_token": "x" * 100_000}}
    yield "a special token", CHAT, special, "eos_token is over 256"
    deep = nested(185, lambda inner: [0] * 500 + [inner])
    yield "depth", CHAT, {"tools": [tool(0, default=deep)]}, "deeply nested"
    call = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": json.dumps({"a": deep})}}],
    }
    yield "depth in a call", CHAT, {"messages": [*QUESTION, call]}, "deeply nested"
    yield "stop strings", CHAT, {"stop": ["x"] * many}, "the limit is 256"
    yield "values", CHAT, {"unknown": [[]] * 5_000_000}, "the limit is 1000000"
    yield "wrong tokens", "/v1/completions", {"prompt": [None] * 2 * many}, "prompt[0]"
    yield "wrong parts", CHAT, {"messages": [user([5] * 2 * many)]}, "messages[0].content[0]"
    yield "wrong biases", CHAT, {"logit_bias": dict.fromkeys(range(many), "x")}, "logit_bias"
    yield "schema", CHAT, schema(enum=[f"option {number}" for number in range(many)]), "invalid_schema"
    for name, text in [
        ("words", "word " * 2_000_000),
        ("digits", ("1" * 308 + " ") * 100_000),
        ("words under the text limit", "word " * 6 * context),
        ("control tokens under the text limit", "<|im_end|>" * 3 * context),
    ]:
        yield name, CHAT, {"messages": [user(text)]}, TOO_LONG
        yield f"{name}, to continue", "/v1/completions", {"prompt": text + "word " * context}, TOO_LONG
    thought = {"role": "assistant", "reasoning": "word " * 2_000_000}
    yield "reasoning", CHAT, {"messages": [*QUESTION, thought]}, TOO_LONG
    yield "long messages", CHAT, {"messages": [user("word " * 2000)] * 5000}, TOO_LONG


def within_the_limits():
    """These are refused only once they have been read, since no single count rules them out."""
    yield "parts", MESSAGES, {"messages": [user(["a"] * 990_000)]}, TOO_LONG
    yield "results", MESSAGES, {"messages": [user([{"type": "tool_result"}] * 240_000)]}, "the limit is 5000"
    calls = {"role": "assistant", "tool_calls": [tool(number) for number in range(2400)]}
    results = [{"role": "tool", "name": "none of them", "content": "x" * 50}] * 2400
    yield "calls", CHAT, {"messages": [*QUESTION, calls, *results]}, TOO_LONG
    indented = nested(60, lambda inner: [0] * 900_000 if isinstance(inner, dict) else [inner])
    yield "indented values", CHAT, {"tools": [tool(0, default=indented)]}, TOO_LONG
    wide = tool(0, type="object", properties=dict.fromkeys(range(200_000), {}))  # noqa: RUF024
    yield "parameters", CHAT, {"tools": [wide], "tool_choice": "required"}, TOO_LONG
    yield "integers", CHAT, {"unknown": [10**4000] * 15_000, "n": 2}, "n is not supported"
    yield "a lone surrogate", CHAT, {"messages": [user("x" * 60_000_000 + "\ud800")]}, TOO_LONG


def chain(length, link):
    links = {str(number): link({"$ref": f"#/$defs/{number + 1}"}) for number in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


def hostile_schemas():
    """In the server's own process, each of these would crash it or hold it for minutes."""
    late = {"a": {"type": "boolean"}, "b": {"type": "string", "pattern": f"^{'ab' * 450_000}$"}}
    schemas = {
        "references": chain(20_000, lambda next_one: next_one),
        "arrays": chain(9000, lambda next_one: {"type": "array", "items": next_one}),
        "optional properties": {"type": "object", "properties": {number: {} for number in range(30_000)}},
        "patterns": {"type": "string", "allOf": [{"pattern": f"{number}x"} for number in range(20_000)]},
        "optional letters": {"type": "string", "pattern": f"^{'a?' * 100_000}$"},
        "a pattern met in mid-reply": {"type": "object", "properties": late, "required": list(late)},
    }
    for name, keywords in schemas.items():
        yield f"a schema of {name}", CHAT, schema(**keywords) | {"enable_thinking": False}, "invalid_schema"
    required = {"tools": [tool(0, **chain(2800, lambda next_one: next_one))], "tool_choice": "required"}
    yield "a tool of references", CHAT, required, "invalid_schema"


def body_of(fields):
    return {"messages": QUESTION, "input": QUESTION, **fields}
