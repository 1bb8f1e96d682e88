"""The controls work, and stay under the pointer."""

import os
import shutil

import pytest
from playwright.sync_api import expect

from mlxserve.config.settings import Preset
from support.browsing import PHONE, button, respell, say, say_and_wait, sent, think_for_ever
from support.harness import ANSWER, until

pytestmark = pytest.mark.browser


DISTANCE_FROM_END = "box => box.scrollHeight - box.scrollTop - box.clientHeight"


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
    expect(page.locator(".reply footer").last).to_contain_text("cached")
    expect(page.locator(".reply footer").last).not_to_contain_text("· 0% of")

    page.set_viewport_size(PHONE)
    think_for_ever(page)
    page.keep("phone")
    button(page, "Answer now").click()
    expect(page.locator(".answer").last).to_have_text(ANSWER)
    button(page, "New chat").click()
    expect(page.locator("article")).to_have_count(0)


def test_the_way_of_thinking_follows_the_server_and_then_the_user(page, serve, toy):
    page.goto(serve(toy("plain", "runaway"), thinking_budget=8, pace_thinking=True).url)
    expect(page.locator("#manner")).to_have_value("paced")
    say_and_wait(page, "Six times seven?")
    expect(page.locator(".reply details")).to_contain_text("Room is short")
    page.locator("#manner").select_option(label="freely")
    say_and_wait(page, "And now?")
    expect(page.locator(".reply details").nth(1)).to_contain_text("Okay")
    expect(page.locator(".reply details").nth(1)).not_to_contain_text("Room is short")


def test_an_api_key_and_a_second_model(page, serve, toy, tmp_path):
    shutil.copytree(toy(), tmp_path / "models" / "team" / "other")
    page.goto(serve(toy(), api_key="sesame", models_dir=[tmp_path / "models"]).url)
    for key, note in (("wrong", "this tab only"), ("sesame", "refused")):
        expect(page.locator("#key-note")).to_contain_text(note)
        page.keep("key")
        page.keyboard.type(key)
        page.keyboard.press("Enter")
    page.get_by_label("Model").select_option("team/other")
    say_and_wait(page, "Who are you?")
    expect(page.locator(".model-name")).to_have_text("team/other")


def test_a_double_click_on_send_asks_once_and_stops_nothing(page, runaway):
    page.goto(runaway.url)
    page.get_by_label("Message").fill("Think for ever.")
    place = button(page, "Send").bounding_box()
    button(page, "Send").dblclick(delay=60)
    page.wait_for_function("() => document.querySelector('.thought').textContent.length > 300")
    expect(page.locator(".question")).to_have_text(["Think for ever."])
    expect(page.locator("summary")).to_contain_text("Thinking")
    assert button(page, "Send").bounding_box() == place


def test_cancel_says_so_and_a_second_click_spares_the_next_row(page, runaway):
    streams = [runaway.start_thinking() for _ in range(2)]
    page.goto(f"{runaway.url}/#status")
    expect(rows := page.locator("#requests li")).to_have_count(2)
    place = button(page, "Cancel").first.bounding_box()
    page.mouse.click(place["x"] + 9, place["y"] + 9)
    expect(rows.first).to_contain_text("Cancelled")
    page.keep("status-cancelled")
    page.wait_for_timeout(3500)  # longer than an ended row stays when no pointer is over the list
    page.mouse.click(place["x"] + 9, place["y"] + 9)
    page.mouse.move(0, 0)
    expect(rows).to_have_count(1)
    assert [entry["id"] for entry in runaway.http.get("/v1/requests").json()["data"]] == [streams[1][1]]


@pytest.mark.skipif("FIREFOX" in os.environ, reason="Playwright cannot touch in Firefox")
@pytest.mark.parametrize("page", [{"has_touch": True, "is_mobile": True}], indirect=True)
def test_a_second_tap_spares_the_next_row(page, runaway):
    streams = [runaway.start_thinking() for _ in range(2)]
    page.goto(f"{runaway.url}/#status")
    expect(rows := page.locator("#requests li")).to_have_count(2)
    place = button(page, "Cancel").first.bounding_box()
    page.touchscreen.tap(place["x"] + 9, place["y"] + 9)
    expect(rows.first).to_contain_text("Cancelled")
    page.wait_for_timeout(4000)
    page.touchscreen.tap(place["x"] + 9, place["y"] + 9)
    page.get_by_role("heading", name="Memory").tap()
    expect(rows).to_have_count(1)
    assert [entry["id"] for entry in runaway.http.get("/v1/requests").json()["data"]] == [streams[1][1]]


def test_answer_now_says_what_became_of_it(page, runaway):
    page.route("**/answer-now", lambda _: None)  # as a server that hangs
    page.goto(runaway.url)
    think_for_ever(page)
    page.keyboard.press("Escape")
    expect(page.locator(".reply footer")).to_have_text("Asked to answer…")
    expect(page.locator(".reply footer .error")).to_have_text("The server does not answer.")


def test_only_a_budget_that_the_user_set_is_sent(page, serve, toy):
    page.goto(serve(toy(), max_thinking_budget=64).url)
    expect(page.locator("#budget")).to_have_value("64")
    say_and_wait(page, "One.")
    page.locator("#budget").fill("8")
    say_and_wait(page, "Two.")
    assert [body["thinking_budget"] for body in sent(page)] == [None, 8]


def test_a_thought_can_be_read_while_it_grows(page, runaway):
    page.goto(runaway.url)
    think_for_ever(page)
    thought = page.locator(".thought")
    until(lambda: thought.evaluate("box => box.scrollTop") > 100)
    thought.hover()
    page.mouse.wheel(0, -100_000)
    until(lambda: thought.evaluate(DISTANCE_FROM_END) > 100)
    # The first turn stops short of the top by any lines that came while the browser was scrolling.
    page.mouse.wheel(0, -100_000)
    until(lambda: thought.evaluate("box => box.scrollTop") == 0)
    height = thought.evaluate("box => box.scrollHeight")
    until(lambda: thought.evaluate("box => box.scrollHeight") > height + 60)
    assert thought.evaluate("box => box.scrollTop") == 0
    thought.evaluate("box => box.scrollTop = box.scrollHeight")
    height = thought.evaluate("box => box.scrollHeight")
    until(lambda: thought.evaluate("box => box.scrollHeight") > height + 60)
    assert thought.evaluate(DISTANCE_FROM_END) < 2


def test_the_chat_still_follows_after_a_visit_to_status(page, runaway, monkeypatch):
    respell(runaway, monkeypatch, {b"The": "A line.\n\n" * 80})
    page.goto(runaway.url)
    think_for_ever(page, "Many\n" * 60)
    page.get_by_role("link", name="Status").click()
    button(page, "Answer now").click()
    expect(page.locator(".answer")).to_contain_text("exactly")
    page.get_by_role("link", name="Chat").click()
    expect(button(page, "Try again")).to_be_in_viewport()
    think_for_ever(page)
    expect(button(page, "Answer now")).to_be_in_viewport()


def test_status_shows_and_steers_other_apps(page, runaway):
    page.goto(f"{runaway.url}/#status")
    expect(page.locator("#thoughts-summary")).to_have_text("Nothing has thought yet.")
    for budget in (64, 64, 32, 128):
        runaway.chat(thinking_budget=budget)
    closer = str(*runaway.spec.vocabulary.encode("</think>"))
    runaway.chat(thinking_budget=128, logit_bias={closer: 100}, max_tokens=140)
    stream, _ = runaway.start_thinking(thinking_budget=20_000)
    expect(page.locator("#requests li").last).to_contain_text("of 20,000 tokens")
    expect(page.locator("#plot rect")).to_have_count(5)
    page.keep("status")
    page.set_viewport_size(PHONE)
    page.keep("status-phone")
    button(page, "Answer now").last.click()
    assert list(stream)[-2]["thinking"]["ended_by"] == "client"
    page.mouse.move(0, 0)
    expect(page.locator("#requests li")).to_have_count(0)


def test_a_preset_sets_the_controls_and_a_sure_thought_is_told_apart(page, serve, toy):
    presets = {"quick": Preset(settings={"thinking_budget": 900, "stop_thinking_when_sure": True})}
    server = serve(toy("plain", "sure"), presets=presets)
    page.goto(server.url)
    page.locator("#budget").fill("5")
    say_and_wait(page, "One.")
    expect(page.locator("optgroup[label=Presets]")).to_have_text("quick")
    page.get_by_label("Model").select_option("quick")
    expect(page.locator("#manner")).to_have_value("sure")
    expect(page.locator("#budget")).to_have_value("900")
    say_and_wait(page, "Two.")
    expect(page.locator("summary").last).to_contain_text("stopped when sure")
    page.keep("sure")
    page.get_by_label("Model").select_option(server.spec.name)
    expect(page.locator("#budget")).to_have_value("5")
    page.get_by_role("link", name="Status").click()
    expect(page.locator("#thoughts-summary")).to_have_text(
        "Cut short: 1 of the last 2. Stopped when sure: 1."
    )
    expect(page.locator("#plot rect.sure")).to_have_count(1)
    page.keep("status-sure")


def test_a_row_forgets_a_lost_answer_and_hands_on_the_focus(page, runaway):
    stream, _ = runaway.start_thinking()
    page.goto(f"{runaway.url}/#status")
    page.route("**/answer-now", lambda route: route.abort())
    button(page, "Answer now").press("Enter")
    expect(row := page.locator("#requests li")).to_contain_text("The server does not answer.")
    expect(row).to_contain_text("Thinking")
    stream.close()
    expect(row).to_have_count(0)
    expect(page.get_by_role("heading", name="Running requests")).to_be_focused()


def test_the_header_takes_two_lines_on_a_phone(page, thinker):
    page.set_viewport_size(PHONE)
    page.goto(thinker.url)
    expect(page.get_by_label("Model")).to_contain_text(thinker.spec.name)
    assert (
        page.locator("header").bounding_box()["height"]
        < 3 * button(page, "New chat").bounding_box()["height"]
    )
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_a_screen_reader_gets_no_markdown(page, thinker, monkeypatch):
    respell(thinker, monkeypatch, {b"The": "## Result\n\n**The**"})
    page.goto(thinker.url)
    say_and_wait(page, "Well?")
    expect(page.locator("#announcer")).to_have_text(f"Result {ANSWER}")
