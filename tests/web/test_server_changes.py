"""The page stays true when the server restarts, dies or hangs."""

import shutil
import signal

import pytest
from playwright.sync_api import expect

from support.browsing import button, paste, say, say_and_wait, think_for_ever
from support.harness import ANSWER, Server, ServerProcess, free_port

pytestmark = pytest.mark.browser


def test_the_page_follows_a_restart_with_another_model(page, toy, tmp_path):
    for name in ("first", "second"):
        shutil.copytree(toy(), tmp_path / name)
    with Server(tmp_path / "first", port=(port := free_port())) as server:
        page.goto(server.url)
        page.get_by_label("Model").select_option(index=0)
        say_and_wait(page, "One.")
    expect(page.locator("#connection")).to_have_text("The server does not answer.")
    say(page, "Two.")
    expect(page.locator("footer .error")).to_have_text("The server does not answer.")
    with Server(tmp_path / "second", port=port, thinking_budget=7):
        expect(page.get_by_label("Model")).to_contain_text("second")
        expect(page.locator("#budget")).to_have_value("7")
        expect(page.locator("#connection")).to_be_hidden()
        button(page, "Try again").click()
        expect(page.locator(".answer")).to_have_text([ANSWER, ANSWER])
        expect(page.locator(".model-name")).to_contain_text(["first", "second"])


def test_a_hang_and_a_crash_are_named(page, toy):
    with ServerProcess(toy("plain", "runaway")) as server:
        page.goto(server.url)
        think_for_ever(page, "My dog is called Biscuit")
        page.get_by_role("link", name="Status").click()
        expect(button(page, "Cancel")).to_be_enabled()
        server.process.send_signal(signal.SIGSTOP)
        try:
            expect(page.locator("#connection")).to_have_text("The server does not answer.")
            expect(page.locator("#requests li:has(button:not([aria-disabled=true]))")).to_have_count(0)
            page.keep("status-down")
            expect(page.locator("#requests li")).to_have_count(0)
        finally:
            server.process.kill()
        page.get_by_role("link", name="Chat").click()
        expect(page.locator("footer .error")).to_have_text("The server went away before the reply ended.")
        page.keep("crashed")
    with Server(toy(), port=int(server.url.rpartition(":")[2])):
        assert say_and_wait(page, "Its name?") == [
            ("user", "My dog is called Biscuit"),
            ("user", "Its name?"),
        ]
        expect(page.locator(".answer").last).to_have_text(ANSWER)


def test_a_new_key_is_asked_for_without_taking_the_keyboard(page, toy):
    with Server(toy(), port=(port := free_port())) as server:
        page.goto(server.url)
        say_and_wait(page, "One.")
    button(page, "Try again").click()
    expect(page.locator("footer .error")).to_have_text("The server does not answer.")
    expect(page.locator(".answer")).to_have_text(ANSWER)
    page.keyboard.type("Half a ")
    with Server(toy(), port=port, api_key="sesame"):
        expect(key := page.get_by_label("API key")).to_be_visible()
        page.keyboard.type("sentence.")
        expect(page.get_by_label("Message")).to_have_value("Half a sentence.")
        expect(page.locator("#connection")).to_be_hidden()
        page.keep("key-again")
        page.keyboard.press("Enter")
        key.press("Escape")
        for typed in ("k" * 200_000, "sesame"):
            paste(key, typed)
            key.press("Enter")
        expect(page.locator(".answer")).to_have_text([ANSWER, ANSWER])
        expect(page.locator("summary").last).not_to_contain_text("answered on request")
