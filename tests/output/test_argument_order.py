"""Under a grammar a call's arguments may come in any order, each once."""

import itertools
import json
from functools import cache

import pytest

from mlxserve.core.request import Tool
from mlxserve.output.grammar.compiler import GrammarCompiler
from mlxserve.output.grammar.matcher import Matchers, allowed_tokens
from support.scripted import FORMATS_BY_NAME, vocabulary_of

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
VIEW = {
    "type": "object",
    "properties": {"file": STRING, "first": INTEGER, "lines": INTEGER},
    "required": ["file"],
}
matchers_of = cache(Matchers)


@pytest.fixture
def allows(toy):
    def check(name, schema, *calls, edit=str):
        vocabulary, tool_format = vocabulary_of(toy()), FORMATS_BY_NAME[name]
        matchers = matchers_of(vocabulary)
        compiler = GrammarCompiler(vocabulary, tool_format, matchers)
        matcher = matchers.start(
            compiler.compile(None, [Tool("view", "", schema)], parallel=False, answer_header="")
        )
        verdicts = []
        for arguments in calls:
            tokens = vocabulary.encode(edit(tool_format.write([("view", arguments)])))
            masks = matcher.advance([], draft=tokens)
            may_stop = allowed_tokens(masks[-1], len(vocabulary))[min(vocabulary.stop_tokens)]
            verdicts.append(len(masks) > len(tokens) and bool(may_stop))
        return verdicts

    return check


@pytest.mark.parametrize("name", FORMATS_BY_NAME)
def test_any_order_is_allowed_if_it_has_the_required_arguments_once(allows, name):
    values = {"file": "log.txt", "first": 700, "lines": 30}
    calls = [dict(pairs) for count in range(4) for pairs in itertools.permutations(values.items(), count)]
    assert allows(name, VIEW, *calls) == ["file" in call for call in calls]
    assert allows(name, VIEW, values, edit=lambda text: text.replace("lines", "first")) == [False]
    assert allows(name, VIEW, values | {"first": [1]}) == [False]


@pytest.mark.parametrize("name", ["json_tools", "qwen3_coder"])
def test_so_may_the_properties_of_an_object_within_an_argument(allows, name):
    views = {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/View"}, {"type": "null"}]}}
    view = VIEW | {"properties": VIEW["properties"] | {"more": views}, "additionalProperties": False}
    schema = {"type": "object", "properties": {"views": views}, "$defs": {"View": view}}
    good = {"more": [{"lines": 1, "file": "b"}], "lines": 30, "file": "a", "first": 700}
    calls = ({"views": items} for items in ([good, None], [], [{"lines": 1}], [good | {"other": 1}]))
    assert allows(name, schema, *calls) == [True, True, False, False]


def test_additional_properties_may_stand_between_but_not_replace_a_named_one(allows):
    schema = VIEW | {"additionalProperties": STRING}
    calls = [
        {"x": "1", "lines": 2, "fir": "", "file": "a"},
        {"file": "a", "first": "1"},
        {"file": "a", "x": 1},
    ]
    assert allows("json_tools", schema, *calls) == [True, False, False]


@pytest.mark.parametrize("name", ["json_tools", "qwen3_coder"])
def test_a_tool_may_have_more_arguments_than_a_rule_can_count(allows, name):
    schema = {"type": "object", "properties": {f"p{n}": INTEGER for n in range(70)}, "required": ["p69"]}
    assert allows(name, schema, {"p68": 1, "p69": 1, "p0": 1}, {"p68": 1}) == [True, False]


def test_a_key_may_hold_any_character(allows):
    keys = ['a"b', "é\\", "%json /"]
    schema = json.loads(json.dumps({"type": "object", "properties": dict.fromkeys(keys, INTEGER)}))
    assert allows("json_tools", schema, dict.fromkeys(reversed(keys), 1)) == [True]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": VIEW, "minItems": 1, "maxItems": 2},
        {"type": ["array", "null"], "items": VIEW | {"type": ["object", "null"]}},
        {"items": {"oneOf": [VIEW | {"x-order": 1}, {"type": "null"}]}},
    ],
)
def test_any_order_holds_in_bounded_nullable_and_annotated_values(allows, schema):
    tool = {"type": "object", "properties": {"views": schema}, "$id": "urn:view"}
    calls = ({"views": [view]} for view in ({"lines": 1, "file": "a"}, {"lines": 1}))
    assert allows("json_tools", tool, *calls) == [True, False]


def test_an_array_keeps_its_bounds(allows):
    views = {"type": "array", "items": INTEGER, "minItems": 1, "maxItems": 2}
    calls = ({"views": [0] * count} for count in range(4))
    assert allows("json_tools", {"properties": {"views": views}}, *calls) == [False, True, True, False]


@pytest.mark.parametrize("name", ["json_tools", "qwen3_coder"])
def test_a_union_allows_each_of_its_objects(allows, name):
    either = {"anyOf": [VIEW, {"type": "object", "additionalProperties": INTEGER}]}
    calls = ({"a": value} for value in ({"file": "a"}, {"file": 1}, {"other": 1}, {"other": "a"}))
    assert allows(name, {"properties": {"a": either}}, *calls) == [True, True, True, False]


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "string", "enum": [1, 2]},
        {"type": "array", "items": STRING, "enum": ["x"]},
        {"anyOf": [{"not": {}}]},
        {"$ref": "#Anchored"},
    ],
)
def test_a_schema_that_works_only_in_one_piece_still_works(allows, odd):
    schema = {"properties": {"file": STRING, "odd": odd}, "$defs": {"A": INTEGER | {"$anchor": "Anchored"}}}
    assert allows("json_tools", schema, {"file": "a"}, {"file": 1}) == [True, False]
