"""What a user does on the page."""

import json

from playwright.sync_api import expect

PHONE = {"width": 390, "height": 680}
# Firefox does not tell Playwright a request's body.
RECORD_BODIES = """
    window.bodies = {};
    const plainFetch = fetch;
    window.fetch = (path, options) => {
        if (options?.body) (bodies[path] ??= []).push(options.body);
        return plainFetch(path, options);
    };"""


def sent(page, path="/v1/chat/completions"):
    return [json.loads(body) for body in page.evaluate("path => bodies[path] ?? []", path)]


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def paste(field, text):
    """In Firefox, `fill` would type each letter, and Enter for a line break."""
    field.focus()
    field.evaluate("(field, text) => (field.value = text)", text)


def say(page, text):
    paste(page.get_by_label("Message"), text)
    page.keyboard.press("Enter")


def say_and_wait(page, text):
    """Returns the messages that were sent."""
    num_sent = len(sent(page))
    say(page, text)
    page.wait_for_function("n => bodies['/v1/chat/completions']?.length > n", arg=num_sent)
    expect(button(page, "Try again")).to_be_visible()
    return [(message["role"], message["content"]) for message in sent(page)[-1]["messages"]]


def think_for_ever(page, text="Think for ever."):
    say(page, text)
    expect(page.locator("summary").last).to_contain_text("Thinking")


def respell(server, monkeypatch, spellings):
    """Has the toy write other text for some of its tokens."""
    vocabulary = server.spec.vocabulary
    pieces = [spellings[piece].encode() if piece in spellings else piece for piece in vocabulary._pieces]
    monkeypatch.setattr(vocabulary, "_pieces", pieces)
