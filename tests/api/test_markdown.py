"""What the page is given to show for an answer."""

import random

import pytest

from mlxserve.api.native.markdown.trees import render
from mlxserve.core.limits import MAX_MARKDOWN_LENGTH


def text_of(tree):
    return tree if isinstance(tree, str) else "".join(map(text_of, tree[2:]))


def elements(trees, tag):
    for tree in trees:
        if not isinstance(tree, str):
            yield from [tree] * (tree[0] == tag)
            yield from elements(tree[2:], tag)


def texts(markdown, tag):
    return [text_of(tree) for tree in elements(render(markdown).blocks, tag)]


@pytest.mark.parametrize(
    "text",
    [
        "x**2 + y**2",
        "2*3*4 and (a)*(b)*(c) and 17 * 20 * 1",
        "snake_case_name and other_name",
        "It costs $5, or $10 with tax.",
        "Set $HOME and $PATH, then $(pwd)/$x",
        "calls[0]() and table[i](x)",
        "Open main.py or write to a@b.com",
        "<b>bold</b> <script>alert(1)</script> <img src=x onerror=alert(1)>",
        "[this](javascript:alert(1))",
        "[1]: Smith",
        "one\n  two",
    ],
)
def test_text_that_only_looks_like_markup_is_kept(text):
    [paragraph] = render(text).blocks
    assert paragraph[0] == "p" and all(isinstance(part, str) for part in paragraph[2:])
    assert text_of(paragraph) == text


def test_code_keeps_its_indentation():
    assert texts("Code:\n\n    if x:\n        y()\n", "pre") == ["if x:\n    y()"]
    assert texts("1. Run\n   ```\n   if x:\n       y()\n   ```", "pre") == ["if x:\n    y()"]
    assert texts("```\nunfinished |\n  block", "pre") == ["unfinished |\n  block"]


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        ("| `a || b` | or |", ["a || b", "or"]),
        (r"| `a \| b` | c \| d |", ["a | b", "c | d"]),
        ("| $P(A | B)$ | $|x|$ |", ["P(A|B)", "|x|"]),
        ("| $$ | $$$ |", ["$$", "$$$"]),
        ("| $5 | $6 |", ["$5", "$6"]),
        ("| one | a | b |", ["one", "a | b"]),
        ("one | a || b", ["one", "a || b"]),
    ],
)
def test_a_table_splits_cells_only_between_them(row, cells):
    assert texts(f"| x | y |\n|---|---|\n{row}", "td") == cells


@pytest.mark.parametrize(
    ("text", "display"),
    [
        (r"\[ \boxed{391} \]", "block"),
        (r"So $$\boxed{391}$$.", "block"),
        ("So:\n$$\n\\boxed{391}\n$$", "block"),
        ("1. So:\n   \\[\n   391\n   \\]", "block"),
        (r"It is \(391\).", "inline"),
        ("It is $391$.", "inline"),
        ("It is $ 391 $.", "inline"),
    ],
)
def test_maths_is_typeset(text, display):
    [formula] = elements(render(text).blocks, "math")
    assert (formula[1], text_of(formula)) == ({"display": display}, "391")


def test_aligned_rows_are_set_out_and_per_cent_is_no_comment():
    rows = r"$$\begin{aligned} a &= 5% b \\[2pt] c &= 2 \end{aligned}$$"
    assert texts(rows, "mtr") == ["a=5%b", "c=2"]


@pytest.mark.parametrize("text", [r"$\left( x$", r"$\def\a{\a\a}\a$"])
def test_a_formula_that_cannot_be_typeset_is_shown_as_written(text):
    assert texts(text, "code") == [text]


def test_nothing_is_loaded_and_only_web_addresses_are_links():
    text = r"See https://example.com/a_b_c. ![cat](https://example.com/c.png) $\href{javascript:x}{y}$"
    blocks = render(text).blocks
    links = [link[1]["href"] for link in elements(blocks, "a")]
    assert links == ["https://example.com/a_b_c", "https://example.com/c.png"]
    assert "javascript" not in str(blocks) and not list(elements(blocks, "img"))


@pytest.mark.parametrize("seed", range(5))
def test_rendering_only_the_unsettled_end_gives_the_same_blocks(seed):
    chance = random.Random(seed)
    parts = [
        "# Title",
        "words",
        "1. a",
        "2. b",
        "- c",
        "```\ncode\n\nmore\n```",
        "> q",
        "|a|\n|-|\n|1|",
        "$x$",
    ]
    text = "".join(chance.choice(parts) + chance.choice(["\n", "\n\n"]) for _ in range(30))
    settled, start = [], 0
    for end in range(1, len(text) + 1, 3):
        rest = render(text[start:end])
        assert settled + rest.blocks == render(text[:end]).blocks
        settled += rest.blocks[: rest.settled_blocks]
        start += len("".join(text[start:end].splitlines(keepends=True)[: rest.settled_lines]))
    assert start > len(text) / 2


def test_the_route_refuses_what_it_could_not_show_whole(shared_thinker):
    def post(text):
        return shared_thinker.http.post("/page/markdown", json={"text": text})

    assert post("*a*").json()["blocks"] == [["p", {}, ["em", {}, "a"]]]
    for text, cause in ((">" * 40 + " deep", "nested too deeply"), ("a" * (MAX_MARKDOWN_LENGTH + 1), "text")):
        assert (response := post(text)).status_code == 400 and cause in response.json()["error"]["message"]
