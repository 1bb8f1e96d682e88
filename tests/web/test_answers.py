"""Answers are shown as they were written."""

import pytest
from playwright.sync_api import expect

from support.browsing import PHONE, button, respell, say, say_and_wait
from support.harness import ANSWER

pytestmark = pytest.mark.browser


MARKDOWN = r"""## Steps
1. **Split** 23 into `20 + 3`, unlike x**2 + y**2
   - a *nested* point
2. See https://example.com, not [this](javascript:alert(1))

\[ 17 \times 23 = \boxed{391} \]
$$\begin{aligned} a &= \frac{1}{2} \\ b^2 &= \sqrt{x+1} \end{aligned}$$
\[ 1/7 = 0.\overline{142857} \\ 2\sin^2 x + \ln(y) = \text{25\%} \]

| Language | Year | What the operator `a || b` is short for, in a sentence of some length |
|---|---|---|
| Python | 1991 | Supercalifragilisticexpialidocious_and_then_some_more |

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
    expect(answer.locator("th code")).to_have_text("a || b")
    assert answer.locator("pre").text_content() == 'if x:\n    print("<b>391</b>")'
    assert answer.locator("math").first.evaluate("node => node instanceof MathMLElement")
    expect(answer.locator("img, script, b")).to_have_count(0)
    page.keep("markdown")

    page.set_viewport_size(PHONE)
    lines = """cell => { const range = new Range(); range.selectNodeContents(cell);
        return range.getClientRects().length }"""
    assert answer.get_by_role("cell", name="1991").evaluate(lines) == 1
    is_wider = "node => node.scrollWidth > node.clientWidth"
    assert answer.locator(".table").evaluate(is_wider) and not page.locator("#transcript").evaluate(is_wider)
    answer.locator(".table").scroll_into_view_if_needed()
    page.keep("markdown-phone")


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
    lengths = []
    page.on("request", lambda sent: sent.url.endswith("markdown") and lengths.append(len(sent.post_data)))
    say(page, "Go on.")
    first = page.locator(".answer p").first.element_handle()
    page.wait_for_function("() => document.querySelectorAll('.answer p').length > 600")
    assert first.evaluate("node => node.isConnected")
    assert sum(lengths) < 3 * len(page.locator(".answer").text_content()) + 100 * len(lengths)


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
