"""What is shown is what is sent."""

import pytest
from playwright.sync_api import expect

from support.browsing import button, say_and_wait, think_for_ever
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
    with page.expect_request("**/chat/completions") as sent:
        button(page, "Try again").click()
    assert sent.value.post_data_json["messages"] == [{"role": "user", "content": BISCUIT}]
    expect(page.locator("summary")).to_have_text("Thought · 5 of 5 tokens · budget reached")


def test_a_refused_question_can_be_taken_back(page, serve, toy):
    page.goto(serve(toy(max_position_embeddings=64)).url)
    say_and_wait(page, "7" * 70)
    expect(page.locator("footer.error")).to_contain_text("prompt is too long")
    page.keep("error")
    button(page, "Edit question").click()
    expect(page.get_by_label("Message")).to_have_value("7" * 70)
    expect(page.locator("article")).to_have_count(0)
    assert say_and_wait(page, "7") == [("user", "7")]
