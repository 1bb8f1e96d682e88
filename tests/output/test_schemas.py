"""Schemas as pydantic and zod write them, in a grammar and in a prompt."""

import json

import pytest

from mlxserve.chat.probe.tools import probe_tools
from mlxserve.chat.render.tool_schemas import fit_schema
from mlxserve.core.request import Tool

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
SPOT = {"type": "object", "properties": {"row": INTEGER}}
UNENFORCED = [
    ("pattern", {"type": "string", "format": "email", "pattern": r"^(?!\.)[a-z.]+@[a-z]+\.[a-z]+$"}),
    ("pattern", {"type": "string", "pattern": r"^(a)\1$"}),
    ("format", {"type": "string", "format": "regex"}),
    ("uniqueItems", {"type": "array", "items": INTEGER, "uniqueItems": True}),
    ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 3}}),
    ("patternProperties", {"type": "object", "patternProperties": {"^(?!x)": INTEGER}}),
    ("minProperties", SPOT | {"minProperties": 1, "properties": {"a": INTEGER, "b": INTEGER}}),
    ("not", {"not": NULL}),
    ("maximum", {"type": "number", "maximum": 1.797e308}),
]
HARMLESS = [
    {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},
    {"type": "array", "uniqueItems": False, "minContains": 2},
    {"type": "string", "format": "binary", "uniqueItems": True, "contentEncoding": "base64"},
    {"type": "string", "pattern": "^[a-z]+$", "if": {"minLength": 1}, "deprecated": True, "x-order": 1},
    {"type": "integer", "format": "int64", "readOnly": True, "nullable": True},
    {"type": "object", "minProperties": 0, "dependentRequired": {}, "unevaluatedProperties": True},
    {"type": "object", "properties": {"not": INTEGER, "pattern": STRING}, "default": {"not": 1}},
    {"type": "array", "items": [STRING, INTEGER]},
    {"anyOf": [{"not": {}}, STRING], "$dynamicAnchor": "a", "if": STRING, "then": {}},
    {"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991},
    {"type": "number", "minimum": 0.0, "maximum": 0.5},
]


def holding(schema):
    unused = {"Unused": {"uniqueItems": True}}
    return {"type": "object", "properties": {"x": {"$ref": "#/$defs/X"}}, "$defs": {"X": schema} | unused}


def both_uses(server, schema, strict):
    function = {"name": "act", "parameters": holding(schema), "strict": strict}
    answer = {"type": "json_schema", "json_schema": {"schema": holding(schema), "strict": strict}}
    uses = [
        {"tools": [{"type": "function", "function": function}], "tool_choice": "required"},
        {"response_format": answer},
    ]
    return [server.post(enable_thinking=False, max_tokens=1, **fields) for fields in uses]


@pytest.mark.parametrize(("keyword", "schema"), UNENFORCED)
def test_what_a_grammar_cannot_enforce_is_passed_over_unless_strict(shared_thinker, caplog, keyword, schema):
    caplog.set_level("INFO", "mlxserve")
    assert [reply.status_code for reply in both_uses(shared_thinker, schema, False)] == [200, 200]
    assert caplog.text.count(f"{keyword} at #/$defs/X") == 2
    for reply in both_uses(shared_thinker, schema, True):
        assert reply.status_code == 400 and f"{keyword} at #/$defs/X" in reply.json()["error"]["message"]


@pytest.mark.parametrize("schema", HARMLESS)
def test_what_constrains_nothing_or_can_be_enforced_is_never_refused(shared_thinker, schema):
    assert [reply.json().get("error") for reply in both_uses(shared_thinker, schema, True)] == [None, None]


def spelling(depth):
    """A template that shows types, descriptions, and fields down to `depth`."""

    def spell(schema, left):
        fields = schema.get("properties", {}).items() if left else ()
        inner = [key + spell(field, left - 1) for key, field in fields]
        return f"{schema.get('type')} {schema.get('description')} {inner}"

    def render(_messages, tools=()):
        return "".join(
            tool["function"]["name"] + spell(tool["function"]["parameters"], depth) for tool in tools
        )

    return probe_tools(render, lambda turn: turn)


def shown(schema, facts, definitions=None):
    parameters = {"type": "object", "properties": {"x": schema}, "$defs": definitions or {"Spot": SPOT}}
    return fit_schema(Tool("act", "Acts.", parameters), facts)


@pytest.mark.parametrize(
    ("schema", "plain"),
    [
        (STRING | {"enum": ["a"], "default": "a"}, STRING | {"enum": ["a"], "default": "a"}),
        ({"$ref": "#/$defs/Spot", "description": "Where."}, SPOT | {"description": "Where."}),
        ({"anyOf": [{"$ref": "#/$defs/Spot"}, NULL]}, SPOT | {"nullable": True}),
        ({"allOf": [{"$ref": "#/$defs/Spot"}]}, SPOT),
        ({"type": ["string", "null"]}, STRING | {"nullable": True}),
        ({"const": "a"}, STRING | {"enum": ["a"]}),
        ({"type": "array"}, {"type": "array", "items": {}}),
        (True, {}),
        (
            {"allOf": [SPOT], "properties": {"a": STRING}},
            SPOT | {"properties": {"row": INTEGER, "a": STRING}},
        ),
    ],
)
def test_a_template_with_its_own_notation_gets_plain_schemas(schema, plain):
    tool = shown(schema, spelling(9))
    assert (tool.parameters["properties"]["x"], tool.description) == (plain, "Acts.")


@pytest.mark.parametrize(
    ("depth", "schema"),
    [
        (1, SPOT),
        (9, {"type": "array", "items": SPOT}),
        (9, {"oneOf": [SPOT, STRING]}),
        (9, {"type": "object", "additionalProperties": SPOT}),
        (9, {"type": "integer", "enum": [1, 2]}),
    ],
)
def test_what_it_cannot_show_goes_into_the_description(depth, schema):
    assert json.dumps(schema) in shown(schema, spelling(depth)).parameters["properties"]["x"]["description"]


def test_references_that_loop_or_multiply_are_shown_once():
    def pair(name):
        return {"type": "object", "properties": {key: {"$ref": f"#/$defs/{name}"} for key in "ab"}}

    for definitions in ({"T0": pair("T0")}, {f"T{n}": pair(f"T{n + 1}") for n in range(40)}):
        tool = shown({"$ref": "#/$defs/T0"}, spelling(9), definitions)
        assert json.dumps(definitions) in tool.description and len(json.dumps(tool.parameters)) < 20_000


def test_a_template_that_shows_json_gets_the_schema_as_it_is():
    facts, schema = probe_tools(lambda _, tools=(): json.dumps(tools), dict), {"anyOf": [SPOT, NULL]}
    assert shown(schema, facts).parameters["properties"]["x"] == schema
