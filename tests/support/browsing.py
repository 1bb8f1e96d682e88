"""What a user does on the page."""

from playwright.sync_api import expect

PHONE = {"width": 390, "height": 680}


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def say_and_wait(page, text):
    """Returns the messages that were sent."""
    with page.expect_request("**/chat/completions") as sent:
        say(page, text)
    expect(button(page, "Try again")).to_be_visible()
    return [(message["role"], message["content"]) for message in sent.value.post_data_json["messages"]]


def think_for_ever(page, text="Think for ever."):
    say(page, text)
    expect(page.locator("summary").last).to_contain_text("Thinking")


def respell(server, monkeypatch, spellings):
    """Has the toy write other text for some of its tokens."""
    vocabulary = server.spec.vocabulary
    pieces = [spellings[piece].encode() if piece in spellings else piece for piece in vocabulary._pieces]
    monkeypatch.setattr(vocabulary, "_pieces", pieces)
