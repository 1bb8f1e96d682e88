"""What the page is given to show for an answer."""

import random

import pytest

from mlxserve.api.native.markdown.trees import render
from mlxserve.core.limits import MAX_MARKDOWN_LENGTH, MAX_MARKDOWN_MARKS
from mlxserve.errors import RequestError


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
        "θ**2 + φ**2 and é*2*π",
        "Edit __init__.py if __name__ == '__main__'",
        "*.py or src/**/*.js and lib/**/*.md",
        r"C:\Users\me\_temp\.config",
        "From 5 $ to 10 $ or 5 $ a day and 30 $ a week",
        "From $5-$10",
        "Either 5$ or 6$, in ($) or ($)",
        "x**n + y**n and a*b*c",
        "From $ 5 to $ 10",
        'echo "$HOME" and "$PATH"',
        "=$A$1+$B$2 and $this->$name",
        "5$/kg and 6$/kg, or 5$-10$",
        "391.",
        "1234567.",
        "1234567. That is all.",
    ],
)
def test_text_that_only_looks_like_markup_is_kept(text):
    [paragraph] = render(text).blocks
    assert paragraph[0] == "p" and all(isinstance(part, str) for part in paragraph[2:])
    assert text_of(paragraph) == text


@pytest.mark.parametrize(
    ("text", "bold"),
    [
        ("**17*23 = 391**", ["17*23 = 391"]),
        ("two **API**s, **5**kg and x**n + y**n", ["API", "5"]),
        ("**a*b**", ["a*b"]),
        ("**Note**(see) **$HOME** and **$PATH**", ["Note", "$HOME", "$PATH"]),
        ("**f(x) = x**2**", ["f(x) = x**2"]),
        ("**2*(3+θ)*π**", ["2*(3+θ)*π"]),
        ("这是**重点**内容。これは**GPU**です", ["重点", "GPU"]),
        ("**src/**, **/api**, **.env** and **a**/**b**", ["src/", "/api", ".env", "a", "b"]),
        (r"**__init__.py**, **C:\a\_b** and __two words__", ["__init__.py", r"C:\a\_b", "two words"]),
    ],
)
def test_emphasis_keeps_what_is_inside_it(text, bold):
    assert (texts(text, "strong"), texts(text, "em")) == (bold, [])


def test_a_list_may_begin_on_the_line_after_its_number():
    assert texts("1.\n   a\n2. b", "li") == ["a", "b"]


def test_a_table_may_begin_on_the_line_of_a_lists_marker():
    assert texts("- | a | b |\n  |---|---|\n  | 1 | 2 |", "tr") == ["ab", "12"]


def test_a_tables_head_may_have_pipes_in_code_and_formulas():
    assert texts("| `a || b` | $P(A|B)$ |\n|---|---|\n| a | 1 |", "th") == ["a || b", "P(A|B)"]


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
        (r"| $\|x\|$ | b \|", ["‖x‖", "b |"]),
        ("| $ | $ |", ["$", "$"]),
        ("| one |", ["one", ""]),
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
        (r"It is \boxed{391}.", "inline"),
        (r"So \begin{equation}391\end{equation}", "block"),
    ],
)
def test_maths_is_typeset(text, display):
    [formula] = elements(render(text).blocks, "math")
    assert (formula[1], text_of(formula)) == ({"display": display}, "391")


@pytest.mark.parametrize(
    ("text", "formulas", "shown"),
    [
        (r"$$\boxed{\$18}$$ and $$x$$", ["$18", "x"], "$18 and x"),
        (r"$ \$18 $ and $\$5$", ["$18", "$5"], "$18 and $5"),
        ("Let $ n $ 2-digit numbers with $ k $", ["n", "k"], "Let n 2-digit numbers with k"),
        ("Step 1 $ x = 2 $", ["x=2"], "Step 1 x=2"),
        ("\\[\na\n=\nb\n\\].", ["a=b"], "a=b."),
        ("So \\[\na\n= b\n+ c\n\\]", ["a=b+c"], "So a=b+c"),
        ("- So $$\n  a\n  =\n  b $$ and more.", ["a=b"], "So a=b and more."),
        ("So: $$\na\n$$\n\nthen\n\n$$\nb\n$$", ["a", "b"], "So: athenb"),
        ("$$a$$\nthen", ["a"], "athen"),
        (r"The $n$th CO$_2$ at 25$^\circ$C", ["n", "2", "∘"], "The nth CO2 at 25∘C"),
        (r"$\approx$5, Na$^+$s, $a = b $ and $c$", ["≈", "+", "a=b", "c"], "≈5, Na+s, a=b and c"),
        ("Pay $5 for $x$ or $6 ($y$)", ["x", "y"], "Pay $5 for x or $6 (y)"),
        ("> $$\n> a\n>\n> + b\n> $$", ["a+b"], "a+b"),
        ("\\begin{align}\na &= b\n+ c\n\\end{align}", ["a=b+c"], "a=b+c"),
        (r"So \boxed{\frac{1}{2^{n}}} it is}", ["12n"], "So 12n it is}"),
        ("- Cheap: $$\n- Dear: $$", [], "Cheap: $$Dear: $$"),
        ("Run `echo $$`\n- or `kill $$`", [], "Run echo $$or kill $$"),
    ],
)
def test_a_formula_ends_where_it_should(text, formulas, shown):
    assert texts(text, "math") == formulas
    assert "".join(map(text_of, render(text).blocks)) == shown


@pytest.mark.parametrize(
    ("latex", "tag", "parts"),
    [
        (r"a = 1 \\ b = 2 \\", "mtr", ["a=1", "b=2"]),
        (r"\text{25\%} \text{(\$)} \text{50%}", "mtext", ["25%", "($)", "50%"]),
        (r"\sin x \log_2 n", "mo", ["sin", "log"]),
        (r"\arg\max x \label{eq:best}", "math", ["argmaxx"]),
    ],
)
def test_a_formula_is_set_out_as_a_browser_can_draw_it(latex, tag, parts):
    assert texts(rf"\[ {latex} \]", tag) == parts


def test_a_bar_covers_all_of_its_digits():
    rows = elements(render(r"$0.\overline{142857}$").blocks, "mrow")
    assert [text_of(row) for row in rows if row[1] == {"class": "overline"}] == ["142857"]


def test_aligned_rows_are_set_out_and_per_cent_is_no_comment():
    rows = r"$$\begin{aligned} a &= 5% b \\[2pt] c &= 2 \end{aligned}$$"
    assert texts(rows, "mtr") == ["a=5%b", "c=2"]


@pytest.mark.parametrize("text", [r"$\left( x$", r"$\def\a{\a\a}\a$"])
def test_a_formula_that_cannot_be_typeset_is_shown_as_written(text):
    assert texts(text, "code") == [text]


def test_a_line_is_marked_in_the_row_below_it():
    rows = elements(render(r"$$\begin{array}{r} \hline 1 \\ 2 \\ \hline 3 \end{array}$$").blocks, "mtr")
    assert [text_of(row) for row in rows if "hline" in str(row)] == ["1", "3"]


def test_a_reference_is_a_link_and_every_definition_is_shown():
    text = 'See [this][1] and [that][3].\n\n[1]: https://a.org\n[2]: https://b.org "B"\n[3]: javascript:x'
    assert texts(text, "a") == ["this", "https://a.org", "https://b.org"]
    shown = ["See this and [that][3].", "[1]: https://a.org", "[2]: https://b.org B", "[3]: javascript:x"]
    assert texts(text, "p") == shown


@pytest.mark.parametrize("unit", ["[", "![", "[a](", "*a ", "$x$ ", "\\[\n", "`a ", "|a", "- a\n"])
def test_a_flood_of_markup_is_refused(unit):
    with pytest.raises(RequestError, match="too much markup"):
        render(unit * (MAX_MARKDOWN_MARKS + 1))


def test_tables_cannot_pad_a_short_text_to_millions_of_cells():
    with pytest.raises(RequestError, match="too much markup"):
        render(("|a" * 200 + "\n" + "|-" * 200 + "\n" + "a\n" * 200 + "\n") * 30)


def test_lists_are_shown_whole_or_refused_however_deep():
    assert texts("- " * 14 + "deep", "p") == ["deep"]
    for text in ("- " * 15 + "deep", "> " + "- " * 15 + "deep"):
        with pytest.raises(RecursionError):
            render(text)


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
