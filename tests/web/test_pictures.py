"""Pictures are pasted, dropped or chosen, and stay with their question."""

import base64
import io
import random
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from support.browsing import PHONE, button, say_and_wait, sent
from support.pdfs import SCAN, pdf, words
from support.vision_toys import picture, saved, user

pytestmark = pytest.mark.browser


WATCH_CLICKS = "input => { input.onclick = event => { event.preventDefault(); input.opened = true } }"
DELIVER = """(box, [kind, bytes, texts]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], `${kind}.png`, { type: "image/png" }));
    for (const type of texts) data.setData(type, "words");
    const event = new Event(kind, { bubbles: true, cancelable: true });
    return !box.dispatchEvent(Object.assign(event, { clipboardData: data, dataTransfer: data }));
}"""


def deliver(page, kind, data, texts=()):
    """True if the page took it from the browser."""
    return page.get_by_label("Message").evaluate(DELIVER, [kind, list(data), list(texts)])


def choose(page, *contents, name="chosen.png", media_type="image/png"):
    files = [{"name": name, "mimeType": media_type, "buffer": data} for data in contents]
    page.locator("#chooser").evaluate(WATCH_CLICKS)
    button(page, "Add a picture or PDF").click()
    assert page.locator("#chooser").evaluate("input => input.opened")
    page.locator("#chooser").set_input_files(files)


def question(*parts):
    return ("user", user(*parts)["content"])


def noise(seed, size):
    return saved(Image.frombytes("L", size, random.Random(seed).randbytes(size[0] * size[1])))


@pytest.fixture
def seeing(page, serve, seer):
    page.goto(serve(seer(), thinking_budget=4, max_tokens=24, image_tokens=70).url)
    expect(page.locator("#budget")).to_have_value("4")


def test_pictures_stay_with_their_question(page, seeing):
    place = button(page, "Send").bounding_box()
    assert deliver(page, "paste", picture(1)) and deliver(page, "drop", picture(2))
    choose(page, picture(3, (100, 300)))
    expect(page.locator("#tray img")).to_have_count(3)
    assert button(page, "Send").bounding_box() == place
    first = question(picture(1), picture(2), picture(3, (100, 300)), "Which?")
    page.reload()
    assert say_and_wait(page, "Which?") == [first]
    expect(page.locator("#tray img")).to_have_count(0)

    page.reload()
    expect(page.locator(".question img")).to_have_count(3)
    with page.expect_request("**/chat/completions"):
        button(page, "Try again").click()
    assert sent(page)[-1]["messages"][0]["content"] == first[1]
    button(page, "Edit question").click()
    expect(page.locator("#tray img")).to_have_count(3)
    assert say_and_wait(page, "Which?") == [first]

    deliver(page, "paste", picture(4))
    messages = say_and_wait(page, "")
    assert (messages[0], messages[-1]) == (first, question(picture(4)))
    expect(page.locator(".reply footer").last).to_contain_text("cached")
    expect(page.locator(".reply footer").last).not_to_contain_text("· 0% of")
    choose(page, picture(5), picture(6))
    expect(page.locator("#tray img")).to_have_count(2)
    expect(button(page, "Try again")).to_be_in_viewport()
    page.keep("pictures")
    page.set_viewport_size(PHONE)
    page.keep("pictures-phone")


def test_removing_a_picture_slides_no_other_under_the_pointer(page, seeing):
    choose(page, picture(1), picture(2))
    place = button(page, "Remove chosen.png").first.bounding_box()
    for _ in range(2):
        page.mouse.click(place["x"] + 9, place["y"] + 9)
    page.mouse.move(0, 0)
    expect(page.locator("#tray li")).to_have_count(1)
    assert say_and_wait(page, "This one.") == [question(picture(2), "This one.")]


def test_text_is_still_pasted(page, thinker):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(thinker.url)
    page.evaluate("navigator.clipboard.writeText('Some words')")
    page.get_by_label("Message").press("ControlOrMeta+v")
    expect(page.get_by_label("Message")).to_have_value("Some words")
    assert not deliver(page, "paste", picture(1), ["text/plain", "text/html"])


def test_a_refusal_names_its_cause_and_loses_nothing(page, thinker):
    page.set_viewport_size(PHONE)
    page.goto(thinker.url)
    page.get_by_label("Message").fill("What is it?")
    choose(page, b"PK", name="paper.zip", media_type="application/zip")
    expect(note := page.locator("#tray-note")).to_have_text(
        "paper.zip is not a PDF, or a picture such as a PNG, JPEG or HEIC."
    )
    choose(page, b"broken", picture(1))
    expect(note).to_contain_text("chosen.png cannot be read")
    expect(note).to_contain_text(f"{thinker.spec.name} cannot see pictures")
    page.keep("pictures-refused")
    button(page, "Send").click()
    expect(page.locator("footer .error")).to_contain_text("Could not process image")
    button(page, "Edit question").click()
    expect(page.get_by_label("Message")).to_have_value("What is it?")
    button(page, "Remove chosen.png").click()
    expect(note).to_be_empty()


def test_a_large_picture_is_made_smaller_and_a_full_storage_is_named(page, seeing):
    choose(page, noise(0, (3000, 2000)))
    [(_, [part])] = say_and_wait(page, "")
    sent = Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))
    assert (sent.format, sent.size) == ("JPEG", (2449, 1632))
    expect(page.locator("#unsaved")).to_be_hidden()

    choose(page, noise(1, (2000, 2000)))
    expect(page.locator("#tray-note")).to_contain_text("a reload would lose them")
    assert say_and_wait(page, "")[0] == ("user", [part])
    expect(page.locator("#unsaved")).to_be_visible()
    page.reload()
    expect(page.locator(".question img")).to_have_count(1)


def test_a_text_only_model_is_not_asked_about_an_earlier_picture_unawares(page, serve, seer, toy, tmp_path):
    shutil.copytree(toy(), tmp_path / "models" / "team" / "blind")
    page.goto(serve(seer(), thinking_budget=4, max_tokens=24, models_dir=[tmp_path / "models"]).url)
    choose(page, picture(1))
    say_and_wait(page, "Look.")
    page.get_by_label("Model").select_option("team/blind")
    expect(page.locator("#tray-note")).to_contain_text("team/blind cannot see the pictures in this chat")
    say_and_wait(page, "What was in it?")
    expect(page.locator(".reply footer").last).to_contain_text("without seeing the pictures")
    page.keep("pictures-unseen")
    button(page, "New chat").click()
    page.get_by_label("Model").select_option(index=0)
    choose(page, pdf(SCAN), name="scan.pdf", media_type="application/pdf")
    say_and_wait(page, "Read.")
    page.get_by_label("Model").select_option("team/blind")
    expect(page.locator("#tray-note")).to_contain_text("without any scanned pages")


def test_a_pdf_and_a_phones_picture_are_read(page, seeing):
    choose(page, pdf(words(*["7" * 40] * 5)), name="invoice.pdf", media_type="application/pdf")
    choose(
        page,
        (Path(__file__).parents[1] / "vision" / "portrait.heic").read_bytes(),
        name="IMG.HEIC",
        media_type="",
    )
    expect(page.locator("#tray .file")).to_have_text(["invoice.pdf", "IMG.HEIC"])
    page.keep("files")
    [(_, parts)] = say_and_wait(page, "What is the total?")
    assert [part["type"] for part in parts] == ["file", "image_url", "text"]
    expect(page.locator(".reply footer")).to_have_text(re.compile(r"of [2-9]\d\d prompt tokens"))
    page.keep("files-sent")


def test_a_previous_chat_that_cannot_be_kept_is_named(page, seeing):
    for _ in range(2):
        button(page, "New chat").click()
        choose(page, pdf(words("A")) + b" " * 2_500_000, name="large.pdf", media_type="application/pdf")
        say_and_wait(page, "Well?")
    expect(page.locator("#tray-note")).to_have_text(re.compile("^The browser has no room for the previous"))
