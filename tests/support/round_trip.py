"""Random tools and arguments, for writing in a family's syntax and reading back."""

import json

from mlxserve.core.request import Tool

NAMES = ["act", "act_2", "files.read", "mcp__a-b__c", "größe", "a b", "x:y"]
KEYS = ["x", "xs", "-i", "file path", "näme", "a.b", "type", "name", "$filter"]
WORDS = [
    "a", "b c", " ", "    ", "\n", "\n\n", "\t", "\r\n", '"', "'", "\\", "\\n", "é", "🤔", "<", ">", "&amp;",
    "{", "}", "[", "]", ",", ":", "5", "90210", "1.50", "NULL", "true", "null", '{"a": 1}', "<think>",
    "</think>", "```",
]  # fmt: skip
SCALARS = {
    "integer": [0, -7, 90210, 1234567890123456789],
    "number": [1.5, -0.25, 1e-7, 3],
    "boolean": [True, False],
}


def random_text(chance, tool_format):
    """It may hold any of the format's own tags, though never one that seems to go on with the call."""
    pair = tool_format.pair
    tags = [
        tool_format.start,
        tool_format.end,
        tool_format.foot,
        tool_format.string_quote,
        pair and pair.after,
    ]
    words = [*WORDS, *(f"{tag.strip()} x" for tag in tags if tag)]
    if tool_format.is_python:  # its templates escape nothing
        words = [word for word in words if "\\" not in word and word != "'"] + ["it's"]
    return "".join(chance.choices(words, k=chance.choice([0, 1, 1, 3, 9])))


def random_value(chance, tool_format, definitions, depth=0):
    """A schema, and a value that it allows."""
    kind = chance.choice(["string", "string", *SCALARS, *(["array", "object"] if depth < 2 else [])])
    schema = {"type": kind}
    if kind == "string":
        value = random_text(chance, tool_format) if not depth or not tool_format.is_python else "plain"
    elif kind in SCALARS:
        value = chance.choice(SCALARS[kind])
    else:
        keys = chance.sample(KEYS, chance.randrange(3))
        inner = {key: random_value(chance, tool_format, definitions, depth + 1) for key in keys}
        value = {key: value for key, (_, value) in inner.items()}
        value = list(value.values()) if kind == "array" else value
        schema |= {"properties": {key: each for key, (each, _) in inner.items()}} if kind == "object" else {}
    wrapping = chance.choice(["none", "anyOf", "oneOf", "list", "$ref", "allOf"])
    if wrapping in ("anyOf", "oneOf", "list") and value != "null":
        nullable = {wrapping: [schema, {"type": "null"}]}
        return schema | {"type": [kind, "null"]} if wrapping == "list" else nullable, chance.choice(
            [value, value, None]
        )
    if wrapping in ("$ref", "allOf"):
        definitions[name := f"Type{len(definitions)}"] = schema
        reference = {"$ref": f"#/$defs/{name}"}
        return reference if wrapping == "$ref" else {"allOf": [reference]}, value
    return schema, value


def random_calls(chance, tool_format):
    """Some tools, and calls to them."""
    tools, calls = [], []
    for name in chance.sample(NAMES, 1 if tool_format.one_call_a_turn else chance.randint(1, 3)):
        definitions, keys = {}, chance.sample(KEYS, chance.randrange(4))
        keys = [key.replace(" ", "_") for key in keys] if tool_format.is_python else keys
        arguments = {key: random_value(chance, tool_format, definitions) for key in keys}
        properties = {key: schema for key, (schema, _) in arguments.items()}
        tools.append(Tool(name, "", {"type": "object", "properties": properties, "$defs": definitions}))
        calls.append((name, {key: value for key, (_, value) in arguments.items()}))
    return tools, calls


def as_json(calls):
    """As text, so that 5 is not 5.0 and true is not 1."""
    return [(name, json.dumps(arguments, sort_keys=True)) for name, arguments in calls]


def calls_of(reply):
    return as_json((call.name, json.loads(call.arguments)) for call in reply.tool_calls)
