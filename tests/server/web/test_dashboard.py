"""The dashboard in Chromium."""

import shutil
from itertools import repeat

import pytest
from playwright.sync_api import expect, sync_playwright

from served import until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
OFFLINE += ["--disable-component-update", "--disable-sync"]
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a server's page. The test fails if the page has an error, or asks another origin for anything."""
    pages, faults = [], []

    def open_page(server, **options):
        pages.append(page := browser.new_page(**options))
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "status of 4" in message.text or faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.goto(server.url)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults


def send(page, text, tokens=60):
    expect(page.locator("#send")).to_be_enabled()
    page.fill("#length", str(tokens))
    page.fill("#message", text)
    page.press("#message", "Enter")


def finished(page, replies):
    expect(page.locator('.assistant[aria-busy="false"]')).to_have_count(replies)


def test_a_chat_from_the_key_prompt_to_the_trace(serve, visit):
    server = serve(api_key="key", record_text=True, hold_back=0, mode="watch").start().ready()
    page = visit(server, http_credentials={"username": "", "password": "key"})
    with server.saying(MARKUP):
        send(page, MARKUP)
        finished(page, 1)
    for place in (".user .text", ".assistant .text", "#trace .body > .text"):
        expect(page.locator(place)).to_have_text(MARKUP)
    assert MARKUP in page.text_content("#trace details")

    def loop_then_wait():
        yield from repeat(server.tokenizer.encode(" the")[0], 60)
        server.go.clear()
        yield server.tokenizer.encode(" end")[0]

    with server.saying(loop_then_wait()):
        send(page, "More", 64)
        expect(
            page.locator('[aria-busy="true"] .token.band3').first
        ).to_be_visible()  # while it is being written
        until(lambda: not server.go.is_set())
        server.go.set()
        finished(page, 2)
    server.chat(metadata={"conversation": MARKUP})
    rows = page.locator("#replies tbody tr")
    expect(rows).to_have_count(3)
    expect(rows.first).to_contain_text("looptipped")
    expect(page.locator("#timeline [data-basin=loop] circle")).to_have_count(3)
    expect(page.locator("#conversation [data-basin=loop] circle")).to_have_count(2)
    expect(page.locator("#trace li", has_text="loop tip")).to_have_count(1)
    page.locator("#timeline [data-basin=toxic] circle").last.dispatch_event("click")
    expect(page.locator("#conversation .note")).to_have_text(MARKUP)
    assert page.locator("main img, .text b").count() == 0 and page.title() == "TipGuard"


def test_by_default_no_text_is_kept_and_a_phone_fits(serve, visit):
    server = serve(max_prompt_tokens=50).start().ready()
    with server.saying("A secret answer"):
        reply = server.chat([{"role": "user", "content": "A secret question"}])
    page = visit(server, viewport={"width": 360, "height": 700})
    expect(page.locator("#trace")).to_contain_text("No text is recorded")
    served = [server.http.get(path).text for path in ("/dashboard/state", f"/dashboard/replies/{reply.id}")]
    assert all(reply.id in text and "secret" not in text for text in (page.content(), *served))
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    send(page, "Too many words " * 30, 5)
    expect(page.locator(".problem")).to_contain_text("limit of 50")
