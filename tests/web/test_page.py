"""`make test-browser`: the page in real Chromium, against a real server. SCREENSHOTS=DIR saves each state."""

import os
import shutil
from pathlib import Path

import pytest

from harness import ANSWER

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
pytestmark = pytest.mark.browser

MAC_CHROME = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"
MARKDOWN = """## Steps
1. **Split** 23 into `20 + 3`, since 17 * 20 * 1 is easy, unlike 2**3 + 4**2 or (a)*(b)*(c)
   - a *nested* point
2. See [the rule](https://example.com), not [this](javascript:alert(1))

| part | value |
|---|---|
| 17 × 20 | 340 |

> <img src=x onerror=alert(1)> <script>alert(1)</script>

```python
print("<b>391</b>")
```"""


@pytest.fixture(scope="module")
def browser():
    found = (
        shutil.which(name) for name in (os.environ.get("CHROMIUM", "chromium"), "google-chrome", MAC_CHROME)
    )
    path = next(filter(None, found), None)
    assert path, "Install Chromium or Chrome, or name it in CHROMIUM."
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture(params=["light", "dark"])
def page(browser, request):
    page = browser.new_page(color_scheme=request.param, viewport={"width": 1000, "height": 680})
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog))
    page.on("console", lambda entry: "Content Security" in entry.text and problems.append(entry.text))
    page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or problems.append(sent.url))
    folder = os.environ.get("SCREENSHOTS")
    page.keep = lambda name: folder and page.screenshot(path=Path(folder) / f"{name}-{request.param}.png")
    expect.set_options(timeout=15_000)
    yield page
    page.close()
    assert not problems


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_chat_by_keyboard(page, serve, toy):
    server = serve(toy("plain", "runaway"), thinking_budget=64, reasoning_format="inline")
    assert "default-src 'none'" in page.goto(server.url).headers["content-security-policy"]
    expect(page.locator("#budget")).to_have_value("64")
    page.keep("empty")
    say(page, "<b>Six</b> times seven?")
    expect(page.locator(".reply footer")).to_contain_text("0% of")
    expect(page.locator(".question")).to_have_text("<b>Six</b> times seven?")
    expect(page.locator("summary")).to_have_text("Thought · 64 of 64 tokens · budget reached")
    expect(page.locator(".answer")).to_have_text(ANSWER)

    page.locator("#budget").fill("20000")
    say(page, "Think harder.")
    page.wait_for_function("() => document.querySelectorAll('summary progress')[1].value > 150")
    page.keep("thinking")
    page.keyboard.press("Escape")
    expect(page.locator("summary").last).to_contain_text("answered on request")
    expect(page.locator(".reply footer").last).not_to_contain_text("· 0% of")

    say(page, "Again.")
    page.get_by_role("button", name="Answer now").click()
    expect(page.locator(".answer").last).to_have_text(ANSWER)
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    say(page, "And again.")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".reply footer").last).to_have_text("Stopped.")
    page.set_viewport_size({"width": 390, "height": 680})
    page.keep("narrow")
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)


def test_the_pacing_switch_follows_the_server_and_then_the_user(page, serve, toy):
    page.goto(serve(toy("plain", "runaway"), thinking_budget=8, pace_thinking=True).url)
    expect(switch := page.get_by_role("switch", name="Pace")).to_be_checked()
    say(page, "Six times seven?")
    expect(page.locator(".reply footer")).to_contain_text("% of")
    expect(page.locator(".reply details")).to_contain_text("Room is short")
    page.keep("paced")
    switch.uncheck()
    say(page, "And now?")
    expect(page.locator(".reply details").nth(1)).to_contain_text("Okay")
    expect(page.locator(".reply details").nth(1)).not_to_contain_text("Room is short")


def test_markdown_is_shown_and_markup_stays_text(page, thinker, monkeypatch):
    vocabulary = thinker.spec.vocabulary
    respelled = {b"The": MARKDOWN.encode(), b" answer": b"\nIt"}
    monkeypatch.setattr(vocabulary, "_pieces", [respelled.get(piece, piece) for piece in vocabulary._pieces])
    page.goto(thinker.url)
    say(page, "What is 17 * 23?")
    expect(page.locator(".reply footer")).to_contain_text("tok/s")
    answer = page.locator(".answer")
    for selector, text in {
        "h4": "Steps",
        "ol strong": "Split",
        "ol ul em": "nested",
        "a": "the rule",
    }.items():
        expect(answer.locator(selector)).to_have_text(text)
    expect(answer.locator("td")).to_have_text(["17 × 20", "340"])
    expect(answer.locator("pre")).to_have_text('print("<b>391</b>")')
    expect(answer.locator("img, script, b")).to_have_count(0)
    page.keep("markdown")


def test_status_shows_and_steers_other_apps(page, serve, toy):
    server = serve(toy("plain", "runaway"))
    page.goto(f"{server.url}/#status")
    expect(page.locator("#thoughts-summary")).to_have_text("Nothing has thought yet.")
    page.keep("status-empty")
    for budget in (64, 64, 32, 128):
        server.chat(thinking_budget=budget)
    server.chat(
        thinking_budget=128,
        logit_bias={str(*server.spec.vocabulary.encode("</think>")): 100},
        max_tokens=140,
    )
    stream, _ = server.start_thinking(thinking_budget=20_000)
    expect(page.locator("#requests li")).to_contain_text("Thinking")
    expect(page.locator("#plot rect")).to_have_count(5)
    page.keep("status")
    page.get_by_role("button", name="Answer now").click()
    assert list(stream)[-2]["thinking"]["ended_by"] == "client"
    expect(page.locator("#requests li")).to_have_count(0)


def test_a_reply_that_is_cancelled_elsewhere_is_shown_as_stopped(page, runaway):
    page.goto(runaway.url)
    say(page, "Think for ever.")
    expect(page.locator("summary")).to_contain_text("Thinking")
    [entry] = runaway.http.get("/v1/requests").json()["data"]
    runaway.http.delete(f"/v1/requests/{entry['id']}")
    expect(page.locator(".reply footer:not(.error)")).to_have_text("Stopped.")
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_an_api_key_a_second_model_and_errors(page, serve, toy, tmp_path):
    shutil.copytree(toy(max_position_embeddings=64), tmp_path / "models" / "team" / "short")
    server = serve(toy(), api_key="sesame", models_dir=[tmp_path / "models"])
    page.goto(server.url)
    for key, note in (("wrong", "this tab only"), ("sesame", "refused")):
        expect(page.locator("#key-note")).to_contain_text(note)
        page.keep("key")
        page.locator("#key").fill(key)
        page.keyboard.press("Enter")
    page.get_by_label("Model").select_option("team/short")
    say(page, "7" * 70)
    expect(page.locator("footer.error")).to_contain_text("prompt is too long")
    expect(page.get_by_label("Message")).to_have_value("7" * 70)
    page.keep("error")
