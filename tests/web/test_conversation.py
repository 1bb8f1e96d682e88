"""What is shown is what is sent."""

import pytest
from playwright.sync_api import expect

from support.browsing import button, say_and_wait, sent, think_for_ever
from support.harness import ANSWER

pytestmark = pytest.mark.browser


BISCUIT = "My dog is called Biscuit"


def cancel_from_elsewhere(page, server):
    [entry] = server.http.get("/v1/requests").json()["data"]
    server.http.delete(f"/v1/requests/{entry['id']}")


@pytest.mark.parametrize(
    ("interrupt", "ending"),
    [
        (lambda page, _: button(page, "Stop").click(), "Stopped."),
        (cancel_from_elsewhere, "Cancelled from Status, or by another app."),
        (lambda page, _: page.reload(), "Stopped"),
    ],
    ids=["stop", "cancel", "reload"],
)
def test_an_unanswered_question_stays_in_the_conversation(page, runaway, interrupt, ending):
    page.goto(runaway.url)
    think_for_ever(page, BISCUIT)
    interrupt(page, runaway)
    expect(page.locator(".reply footer:not(.error)")).to_contain_text(ending)
    page.locator("#budget").fill("4")
    assert say_and_wait(page, "Its name?") == [("user", BISCUIT), ("user", "Its name?")]
    expect(page.locator(".question")).to_have_text([BISCUIT, "Its name?"])
    expect(page.locator(".answer").last).to_have_text(ANSWER)
    page.keep("interrupted")


def test_a_reload_keeps_the_conversation_and_the_draft(page, thinker):
    page.goto(thinker.url)
    say_and_wait(page, BISCUIT)
    figures = page.locator(".reply footer").text_content()
    page.get_by_label("Message").fill("Its na")
    page.reload()
    expect(page.locator(".answer")).to_have_text(ANSWER)
    expect(page.locator(".reply footer")).to_have_text(figures)
    expect(page.get_by_label("Message")).to_have_value("Its na")
    assert say_and_wait(page, "Its name?") == [
        ("user", BISCUIT),
        ("assistant", ANSWER),
        ("user", "Its name?"),
    ]
    button(page, "New chat").click()
    page.reload()
    expect(page.locator("#welcome")).to_be_visible()


def test_a_finished_reply_can_be_tried_again(page, thinker):
    page.goto(thinker.url)
    say_and_wait(page, BISCUIT)
    page.locator("#budget").fill("5")
    with page.expect_request("**/chat/completions"):
        button(page, "Try again").click()
    assert [body["messages"] for body in sent(page)] == [[{"role": "user", "content": BISCUIT}]] * 2
    expect(page.locator("summary")).to_have_text("Thought · 5 of 5 tokens · budget reached")


def test_a_refused_question_can_be_taken_back(page, serve, toy):
    page.goto(serve(toy(max_position_embeddings=64)).url)
    say_and_wait(page, "7" * 70)
    expect(page.locator("footer .error")).to_contain_text("too long for the model")
    page.keep("error")
    button(page, "Edit question").click()
    expect(page.get_by_label("Message")).to_have_value("7" * 70)
    expect(page.locator("article")).to_have_count(0)
    assert say_and_wait(page, "7") == [("user", "7")]


def test_an_answer_stays_until_another_has_come(page, serve, toy):
    page.goto(serve(toy("plain", "runaway"), max_tokens=20_000, thinking_budget=4).url)
    say_and_wait(page, BISCUIT)
    page.locator("#budget").fill("30000")
    button(page, "Try again").click()
    expect(footer := page.locator(".reply footer")).to_contain_text("Lower it, and try again.")
    expect(footer).not_to_contain_text("max_tokens")
    expect(page.locator(".answer")).to_have_text(ANSWER)
    expect(footer).to_contain_text("tok/s")
    page.keep("retry-refused")
    page.locator("#budget").fill("15000")
    for interrupt in (button(page, "Stop").click, page.reload):
        button(page, "Try again").click()
        expect(page.locator("summary")).to_contain_text("Thinking")
        interrupt()
        expect(footer).to_contain_text("Stopped")
        expect(page.locator(".answer")).to_have_text(ANSWER)
    page.locator("#budget").fill("4")
    assert say_and_wait(page, "More.")[1] == ("assistant", ANSWER)
    expect(footer.first).not_to_contain_text("Stopped")


def test_a_new_chat_can_be_undone_and_code_keeps_its_indentation(page, thinker):
    page.goto(thinker.url)
    assert say_and_wait(page, "\n    x = 1\n    y = 2\n") == [("user", "    x = 1\n    y = 2")]
    for _ in range(2):
        button(page, "New chat").click()
    page.reload()
    page.keep("new-chat")
    say_and_wait(page, BISCUIT)
    for question in ("x = 1 y = 2", BISCUIT):
        button(page, "Previous chat").click()
        expect(page.locator(".question")).to_have_text([question])
        expect(page.locator(".answer")).to_have_text([ANSWER])


def test_a_refused_question_does_not_spoil_the_next(page, serve, toy):
    page.goto(serve(toy(max_position_embeddings=64)).url)
    say_and_wait(page, "7" * 70)
    expect(page.locator("footer")).to_contain_text("Later messages go without this question.")
    assert say_and_wait(page, "7") == [("user", "7")]
    expect(page.locator(".answer").last).to_have_text(ANSWER)
    page.keep("left-out")
