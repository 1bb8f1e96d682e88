"""Answers are shown as they were written."""

import io

import pytest
from PIL import Image, ImageChops
from playwright.sync_api import expect

from support.browsing import PHONE, button, respell, say, say_and_wait, sent
from support.harness import ANSWER

pytestmark = pytest.mark.browser

IS_WIDER = "node => node.scrollWidth > node.clientWidth"
MARKDOWN = r"""## Steps
1. **Split** 23 into `20 + 3`, unlike x**2 + y**2
   - a *nested* point
2. See https://example.com, not [this](javascript:alert(1))

\[ 17 \times 23 = \boxed{391} \]
$$\begin{aligned} a &= \frac{1}{2} \\ b^2 &= \sqrt{x+1} \end{aligned}$$
\[ 1/7 = 0.\overline{142857} \\ 2\sin^2 x + \ln(y) = \text{25\%} \]

| Language | Year | What the operator is short for, in a sentence of some length |
|---|---|---|
| `a || b` | 1991 | Supercalifragilisticexpialidocious_and_then_some_more |

> <img src=x onerror=alert(1)> <script>alert(1)</script>

    if x:
        print("<b>391</b>")
"""


def test_markdown_and_maths_are_shown_and_markup_stays_text(page, thinker, monkeypatch):
    respell(thinker, monkeypatch, {b"The": MARKDOWN, b" answer": "\nIt"})
    page.set_viewport_size({"width": 1000, "height": 1000})
    page.goto(thinker.url)
    say_and_wait(page, "What is 17 * 23?")
    answer = page.locator(".answer")
    expect(answer).to_contain_text("exactly")
    shown = {
        "h4": "Steps",
        "strong": "Split",
        "ul em": "nested",
        "a": "https://example.com",
        "menclose": "391",
    }
    for selector, text in shown.items():
        expect(answer.locator(selector)).to_have_text(text)
    expect(answer).to_contain_text("x**2 + y**2")
    expect(answer.locator("td code")).to_have_text("a || b")
    assert answer.locator("pre").text_content() == 'if x:\n    print("<b>391</b>")'
    assert answer.locator("math").first.evaluate("node => node instanceof MathMLElement")
    expect(answer.locator("img, script, b")).to_have_count(0)
    page.keep("markdown")

    page.set_viewport_size(PHONE)
    lines = """cell => { const range = new Range(); range.selectNodeContents(cell);
        return range.getClientRects().length }"""
    assert answer.get_by_role("cell", name="1991").evaluate(lines) == 1
    assert answer.locator(".table").evaluate(IS_WIDER) and not page.locator("#transcript").evaluate(IS_WIDER)
    answer.locator(".table").scroll_into_view_if_needed()
    page.keep("markdown-phone")


@pytest.fixture
def answer_of(page, thinker, monkeypatch):
    """The page's answer, once the model has begun it with `text`."""

    def show(text):
        respell(thinker, monkeypatch, {b"The": f"{text}\n\nThe"})
        page.set_viewport_size({"width": 1000, "height": 1000})
        page.goto(thinker.url)
        say_and_wait(page, "Show me.")
        expect(page.locator(".answer")).to_contain_text(ANSWER)
        return page.locator(".answer")

    return show


def keep_wide_and_narrow(page, name):
    page.keep(name)
    page.set_viewport_size(PHONE)
    page.keep(f"{name}-phone")


PROSE = r"""# One
## Two
### Three
#### Four
The $n$th CO$_2$ at 25$^\circ$C costs $5 and $10, for two **API**s and **5**kg. See [the guide][1].

More.

And more.

[1]: https://example.com/guide
[2]: https://example.com/unused "Another source"
"""


def test_headings_and_markup_that_touches_a_word_and_references_are_shown(page, answer_of):
    answer = answer_of(PROSE)
    expect(answer.get_by_role("link", name="the guide")).to_have_attribute(
        "href", "https://example.com/guide"
    )
    expect(answer).to_contain_text("[2]: https://example.com/unused Another source")
    expect(answer.locator("math")).to_have_text(["n", "2", "∘"])
    expect(answer.locator("strong")).to_have_text(["API", "5"])
    expect(answer).to_contain_text("costs $5 and $10")
    sizes = "nodes => nodes.map(node => parseFloat(getComputedStyle(node).fontSize))"
    one, two, three, four, text, *_ = answer.locator("> *").evaluate_all(sizes)
    assert one > two > three > four >= text
    keep_wide_and_narrow(page, "prose")


LATEX = r"""$$\begin{array}{r} 123 \\ \times\ 45 \\ \hline 615 \\ 4920 \\ \hline 5535 \end{array}$$
\[ \begin{array}{c@{\,}cc} & 1 & 7 \\ + & 2 & 3 \\ \hline & 4 & 0 \\ \hline \end{array} \]
\begin{equation} \theta = \arg\max_x f(x) \label{eq:best} \end{equation}"""


def test_a_long_multiplication_has_its_lines_and_no_command_is_mangled(page, answer_of):
    answer = answer_of(LATEX)
    lined = """rows => rows.filter(row => parseFloat(getComputedStyle(row).borderTopWidth))
        .map(row => row.textContent)"""
    assert answer.locator("mtr").evaluate_all(lined) == ["615", "5535", "40", ""]
    expect(answer.locator("math").last).to_have_text("θ=argmaxxf(x)")
    keep_wide_and_narrow(page, "latex")


def test_on_a_phone_only_what_is_wide_scrolls_and_a_table_shows_that_it_does(page, answer_of):
    formula = " + ".join(f"x_{{{index}}}" for index in range(20))
    wide = "| Language " * 6 + "|\n" + "|---" * 6 + "|\n" + "| Python " * 6 + "|"
    answer = answer_of(f"**So ${formula}$**\n\n### ${formula}$\n\n{wide}\n\n| Narrow |\n|---|\n| 1 |")
    keep_wide_and_narrow(page, "wide")
    assert answer.locator("p").first.evaluate(IS_WIDER) and not page.locator("#transcript").evaluate(IS_WIDER)

    def has_shadow(table):
        shaded = Image.open(io.BytesIO(table.screenshot())).convert("L")
        table.evaluate("node => node.style.background = 'none'")
        plain = Image.open(io.BytesIO(table.screenshot())).convert("L")
        return ImageChops.difference(shaded, plain).getextrema()[1] > 8  # a browser dithers gradients

    assert [has_shadow(table) for table in answer.locator(".table").all()] == [True, False]


def test_a_flood_of_brackets_is_shown_as_written(page, thinker):
    page.goto(thinker.url)
    show = """async text => {
        const view = new (await import("/static/answer.js")).AnswerView(change => change());
        view.show("**Soon** replaced", false);
        await view.show(text, true);
        return view.node.textContent }"""
    with page.expect_response("**/markdown") as response:
        assert page.evaluate(show, "[" * 262_000) == "[" * 262_000
    assert response.value.status == 400


@pytest.fixture
def endless_answer(serve, toy, monkeypatch):
    """A server whose answer is `first`, and then `repeated` for ever."""

    def start(first, repeated):
        script = [[b"\n", b"</think>", b"\n\n", b"The", b" answer", b" is", b" answer"]]
        server = serve(toy("plain", script), speculate="off")
        respell(server, monkeypatch, {b"The": first, b" answer": repeated, b" is": repeated})
        return server

    return start


def test_a_long_answer_is_rendered_by_its_end_and_earlier_nodes_stay(page, endless_answer):
    page.goto(endless_answer("First.\n\n", "Some *more* words.\n\n").url)
    say(page, "Go on.")
    first = page.locator(".answer p").first.element_handle()
    page.wait_for_function("() => document.querySelectorAll('.answer p').length > 600")
    assert first.evaluate("node => node.isConnected")
    lengths = [len(body["text"]) for body in sent(page, "/page/markdown")]
    assert lengths and sum(lengths) < 3 * len(page.locator(".answer").text_content()) + 100 * len(lengths)


def test_a_block_that_still_streams_can_be_copied_and_the_button_resets(page, endless_answer):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(endless_answer("```python\n", "print(1)\n").url)
    say(page, "Go on.")
    expect(page.locator("pre")).to_contain_text("print(1)\n" * 60)
    button(page, "Copy").click(delay=300)
    expect(button(page, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()").startswith("print(1)\nprint(1)\n")
    expect(button(page, "Copy")).to_be_visible()
    expect(button(page, "Stop")).to_be_visible()


def test_an_answer_that_cannot_be_rendered_is_shown_as_written(page, thinker, monkeypatch):
    respell(thinker, monkeypatch, {b"The": ">" * 40})
    page.goto(thinker.url)
    say_and_wait(page, "Quote it.")
    expect(page.locator(".answer")).to_have_text(ANSWER.replace("The", ">" * 40))


def test_an_answer_is_rendered_once_the_server_answers_again(page, thinker, monkeypatch):
    respell(thinker, monkeypatch, {b"The": "**The**"})
    page.route("**/markdown", lambda route: route.abort())
    page.goto(thinker.url)
    say_and_wait(page, "Be bold.")
    expect(page.locator(".answer")).to_have_text(ANSWER.replace("The", "**The**"))
    page.wait_for_timeout(300)
    page.unroute("**/markdown")
    expect(page.locator(".answer strong")).to_have_text("The")
