"""Chromium, for tests of the page at `/`."""

import shutil
from contextlib import contextmanager

import pytest

from support.server import PATIENCE

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextmanager
def chromium():
    if (program := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@contextmanager
def watched_page(browser, **options):
    """`page.check()` fails after a script's error, a breach of policy or a request elsewhere."""
    with browser.new_context(**options) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        problems, page.requests = [], []
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: page.requests.append(request))

        def check():
            found, requests = problems[:], page.requests[:]
            problems.clear()
            page.requests.clear()
            assert [line for line in found if not line.startswith("Failed to load resource")] == []
            opened = tuple(each.url for each in requests if each.is_navigation_request())
            assert [each.url for each in requests if not each.url.startswith(opened)] == []

        page.check = check
        yield page


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=PATIENCE * 1000)
    return expect(locator)


def say(page, text):
    page.get_by_role("textbox", name="Message").fill(text)
    page.keyboard.press("Control+Enter")  # on a phone, Enter alone adds a line


def last_posted(page):
    return [each for each in page.requests if each.method == "POST"][-1].post_data_json
