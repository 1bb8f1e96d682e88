"""`make test-browser`: the page in real Chromium, against a real server.

SCREENSHOTS=DIR saves each state, and FIREFOX=firefox uses that browser instead. Firefox 157 needs
Playwright 1.60, since later ones send it a command that it lacks.
"""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from support.browsing import RECORD_BODIES

# The hash of `body {}`, which Playwright adds for a screenshot in Firefox, and the page's policy refuses.
PLAYWRIGHTS_STYLE = "sha256-YjaKGiklmzC6wjXA513HAMmzus8VE61XCOT+SmwNZWA="
MAC_CHROME = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"


@pytest.fixture(scope="package")
def browser():
    if firefox := os.environ.get("FIREFOX"):
        with sync_playwright() as playwright:
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=shutil.which(firefox))
        return
    names = (os.environ.get("CHROMIUM", "chromium"), "google-chrome", MAC_CHROME)
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "Install Chromium or Chrome, or name it in CHROMIUM."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture
def page(browser, request):
    page = browser.new_page(viewport={"width": 1000, "height": 680}, **getattr(request, "param", {}))
    page.add_init_script(RECORD_BODIES)
    problems = []
    page.on("pageerror", lambda error: PLAYWRIGHTS_STYLE in str(error) or problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog))
    page.on("console", lambda entry: "Content Security" in entry.text and problems.append(entry.text))
    page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or problems.append(sent.url))
    page.keep = lambda name: _keep_screenshots(page, name)
    expect.set_options(timeout=20_000)
    yield page
    page.close()
    assert not problems


def _keep_screenshots(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=Path(folder) / f"{name}-{scheme}.png")
