"""The figures on the page are the server's own."""

import re
import threading

import pytest
from playwright.sync_api import expect

from mlxserve.runner.runner import ModelRunner
from support.browsing import button, say, think_for_ever
from support.toys import REASONING

pytestmark = pytest.mark.browser


def test_the_live_count_reaches_the_budget_before_the_reply_ends(page, serve, toy):
    script = [[b"\n", *REASONING], [b"</think>", b"\n\n", b"The", b" answer", b" is", b" answer"]]
    page.goto(serve(toy("plain", script), thinking_budget=32).url)
    say(page, "Answer for ever.")
    expect(page.locator(".answer")).to_contain_text("The answer")
    expect(page.locator("summary")).to_contain_text("32 of 32 tokens")
    expect(button(page, "Stop")).to_be_visible()


def test_the_meter_has_the_servers_ceiling(page, serve, toy):
    page.goto(serve(toy("plain", "runaway"), max_thinking_budget=20_000).url)
    page.locator("#budget").fill("30000")
    think_for_ever(page)
    expect(page.locator("summary")).to_contain_text("of 20,000 tokens")
    expect(page.locator("summary progress")).to_have_attribute("max", "20000")


def test_no_budget_is_shown_where_none_was_set(page, runaway):
    page.goto(runaway.url)
    think_for_ever(page)
    expect(page.locator("summary")).to_have_text(re.compile(r"^Thinking · [\d,]+ tokens$"))
    page.get_by_role("link", name="Status").click()
    expect(page.locator("#requests span")).to_have_text(re.compile(r"^Thinking · [\d,]+ tokens$"))
    expect(page.locator("#requests progress")).to_be_hidden()


def test_a_queued_request_says_that_it_waits(page, serve, toy):
    server = serve(toy("plain", "runaway"), max_concurrency=1, thinking_budget=1)
    stream, _ = server.start_thinking(thinking_budget=20_000)
    page.goto(server.url)
    say(page, "Me next.")
    expect(page.locator(".model-name")).to_have_text(server.spec.name)
    expect(page.locator(".reply footer")).to_have_text("Waiting…")
    stream.close()
    expect(page.locator("summary")).to_have_text("Thought · 1 of 1 token · budget reached")


def test_status_says_that_a_model_is_loading_and_draws_no_budget_that_nobody_set(
    page, serve, toy, monkeypatch
):
    may_load, load_slice = threading.Event(), ModelRunner.load_slice
    monkeypatch.setattr(ModelRunner, "load_slice", lambda runner: may_load.wait(30) and load_slice(runner))
    server = serve(toy(), wait=False, max_tokens=300)
    page.goto(f"{server.url}/#status")
    expect(page.locator("#loaded")).to_contain_text("Loading…")
    may_load.set()
    assert server.chat()["thinking"]["budget"] < 300
    expect(page.locator("#plot rect")).to_have_count(1)
    expect(page.locator("#plot .cap")).to_have_count(0)
    expect(page.locator("#loaded")).not_to_contain_text("Loading…")
