"""The inspector in headless Chromium, against real servers. `make test-browser` runs these tests."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.browser.steps import DESKTOP, PHONE, PLAIN_HOST
from tests.server.live import KEY

PATIENCE = 120_000  # milliseconds; it only keeps a broken page from hanging the tests
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="session")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        give_up = pytest.fail if os.environ.get("LOGITSMITH_REQUIRE_BROWSER") else pytest.skip
        give_up("the inspector's tests need chromium or google-chrome on PATH")
    loopback = [f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET + loopback)


@pytest.fixture
def visit(browser):
    """Opens an address in a new profile. The test fails if a script throws, or the page loads from another origin."""
    contexts, faults = [], []

    def open_page(address, viewport=DESKTOP):
        contexts.append(browser.new_context(permissions=["clipboard-read", "clipboard-write"], viewport=viewport))
        contexts[-1].set_default_timeout(PATIENCE)
        page, origin = contexts[-1].new_page(), "/".join(address.split("/")[:3])
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Failed to load resource" in message.text or faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
        page.goto(address)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture
def page(server, visit):
    page = visit(server.url)
    page.get_by_label("Prompt").fill("hi")
    return page


@pytest.fixture(params=[DESKTOP, PHONE], ids=["desktop", "phone"])
def either_page(page, request):
    page.set_viewport_size(request.param)
    return page


@pytest.fixture
def phone(page):
    page.set_viewport_size(PHONE)
    return page


@pytest.fixture
def keyed_page(guarded_server, visit):
    page = visit(guarded_server.url)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    page.get_by_label("Prompt").fill("hi")
    return page
