"""Whatever a model writes as arguments, the pieces on Messages add up to an object that says so."""

import json
import random

import jiter

from mlxserve.api.anthropic.tool_input import ToolInputStream
from mlxserve.api.schemas.tools import arguments_as_object, tool_call
from mlxserve.core.request import ToolCall

ARGUMENTS = {
    "a": 'say "hi"\n\\ 🤔',
    "b": [1, -2.5e-9, True, None, [], {}],
    'c"': {"d": ["", {"e": 0}]},
    "f": 10,
}
MISTAKES = [*'"\\{}[],: \n0-.ex', "", "\\ud800", "}{", "null"]


def pieces_of(text, chance, *, is_cut=False):
    stream, pieces = ToolInputStream(), []
    while text:
        size = chance.randint(1, 6)
        pieces.append(stream.feed(text[:size]))
        text = text[size:]
    return [*pieces, stream.finish(is_cut=is_cut)]


def test_good_arguments_pass_unchanged_and_bad_ones_come_back_as_written():
    chance = random.Random(0)
    for _ in range(1000):
        text = json.dumps(ARGUMENTS, ensure_ascii=chance.random() < 0.5, indent=chance.choice([None, 1]))
        at = chance.randrange(len(text) + 1)
        text = text[:at] + chance.choice(MISTAKES) + text[at + chance.choice([0, 1, len(text)]) :]
        sent = ""
        for piece in filter(None, pieces_of(text, chance)):
            sent += piece
            jiter.from_json(sent.encode(), partial_mode=True)  # as the SDK does with each piece
        if ToolCall("", "f", text).is_whole:
            assert sent == text
        else:
            received = json.loads(sent)
            assert tool_call("", "f", received).arguments == text
            assert all(value is None for key, value in received.items() if key != "INVALID_JSON")


def test_a_number_that_json_cannot_write_back_is_invalid():
    assert arguments_as_object(ToolCall("", "f", '{"a": 1e999}')) == {"INVALID_JSON": '{"a": 1e999}'}


def test_a_long_string_is_not_held_back_and_a_cut_leaves_it_open():
    text = '{"file": {"lines": ["' + "word " * 200
    *pieces, last = pieces_of(text, random.Random(0), is_cut=True)
    assert ("".join(pieces), last) == (text, "")
