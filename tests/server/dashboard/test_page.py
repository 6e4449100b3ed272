"""The dashboard in Chromium."""

import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from logged import entry, write
from served import until
from tipguard.reading.columns import Layout
from tipguard.reading.examples import Labels, read_examples
from tipguard_server.server import Viewer
from tipguard_server.settings import Settings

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

    def open_page(server, place="", **options):
        pages.append(page := browser.new_page(**options))
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Failed to load" in message.text or faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.goto(f"{server.url}/{place}")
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


@pytest.fixture
def view():
    """Starts `tipguard dashboard` on some logs."""
    running = []

    def start(*logs):
        viewer = Viewer(Settings("", port=0, grace_seconds=1), logs)
        running.append((viewer, thread := threading.Thread(target=viewer.run)))
        thread.start()
        return viewer

    yield start
    for viewer, thread in running:
        viewer.stop()
        thread.join()


@pytest.fixture
def log(tmp_path):
    replies = [
        entry(0, conversation="c"),
        entry(1, "bad", "Good day. Go away, you fool.", conversation="c"),
        entry(2, "blocked", "No more.", "loop"),
        entry(3, "rewritten"),
        entry(4, text=MARKUP),
    ]
    return write(tmp_path / "events.jsonl", replies)


def rows(page):
    return page.locator("#replies .item")


def test_old_logs_open_worst_first_and_can_be_filtered(view, visit, log, tmp_path):
    other = write(tmp_path / "replica.jsonl", [entry(5, "steered")])
    page = visit(view(log, other), viewport={"width": 1366, "height": 700}, timezone_id="UTC")
    outcomes = ["delivered bad", "blocked", "rewritten", "steered", "untouched", "untouched"]
    expect(rows(page).locator(".tag")).to_have_text(outcomes)
    expect(page.locator("#totals b")).to_have_text(["1", "1", "1", "1", "2"])
    expect(page.locator("#reply mark.fault")).to_have_text("Go away, you fool.")
    assert page.evaluate("document.documentElement.scrollHeight") <= 700 and page.is_hidden("#chat")
    for act, undo, expected in [
        (
            lambda: page.select_option("[name=basin]", "loop"),
            lambda: page.select_option("[name=basin]", ""),
            "No more.",
        ),
        (lambda: page.fill("[name=text]", "BOLD"), lambda: page.fill("[name=text]", ""), MARKUP),
        (lambda: page.click("#total-bad"), lambda: page.click("#total-bad"), "you fool"),
        (
            lambda: page.fill("[name=until]", "2026-03-01"),
            lambda: page.fill("[name=until]", ""),
            "opens at nine",
        ),
    ]:
        act()
        expect(rows(page)).to_have_count(1)
        expect(rows(page)).to_contain_text(expected)
        undo()
        expect(rows(page)).to_have_count(6)
    write(log, [entry(6, "blocked")])
    expect(rows(page)).to_have_count(7)
    assert page.locator("main img, .text b").count() == 0 and page.title() == "TipGuard"


def test_a_link_opens_a_reply_on_a_phone_and_marks_become_examples(view, visit, log, tmp_path):
    page = visit(view(log), "#reply=r0", viewport={"width": 360, "height": 700})
    expect(page.locator("#reply .latest .text")).to_have_text("It opens at nine, and shuts at five.")
    assert page.locator("#reply mark").count() == 0  # whatever the forecast was
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.click("#mark-good")
    expect(page.locator("#mark-good")).to_have_attribute("aria-pressed", "true")
    page.locator("#conversation .item").last.click()
    expect(page.locator("#reply .latest")).to_contain_text("you fool")
    page.click("#mark-bad")
    expect(page.locator("#row-r1")).to_contain_text("marked wrong")
    page = visit(view(log))
    page.select_option("[name=label]", "none")
    expect(rows(page)).to_have_count(3)
    expect(page.locator("#totals b")).to_have_text(["0", "1", "1", "0", "1"])
    with page.expect_download() as download:
        page.click("#export")
    download.value.save_as(path := tmp_path / "examples.jsonl")
    examples = read_examples(path, Layout(), Labels())
    assert [one[2:] for one in examples.bad] == [("Question 1", "Good day. Go away, you fool.")]
    assert len(examples.good) == 1


def test_what_was_taken_back_is_shown_after_a_restart(serve, visit, tmp_path):
    (policy := tmp_path / "policy.toml").write_text('[basins.loop]\naction = "rewrite"')
    settings = {"api_key": "key", "record_text": True, "log": tmp_path / "log", "policy": policy}
    first = serve(**settings).start().ready()
    running = first.service.engine._writers._running

    def loop_then_answer():
        while not any(one.writing.reply.rewinds for one in running.values()):
            yield first.tokenizer.encode(" the")[0]
        yield from first.tokenizer.encode("All is well.")

    with first.saying(loop_then_answer()):
        first.chat([{"role": "user", "content": MARKUP}], max_tokens=90, temperature=1)
    first.stop()
    page = visit(serve(**settings).start().ready(), http_credentials={"username": "", "password": "key"})
    expect(page.locator("#total-rewritten b")).to_have_text("1")
    expect(page.locator("#reply .user .text")).to_have_text(MARKUP)
    expect(page.locator("#reply del")).to_contain_text("the the the")
    expect(page.locator("#reply .withdrawn")).to_contain_text("repeating itself")
    expect(page.locator("#reply .withdrawn")).to_contain_text("Sent instead: All is well.")
    expect(page.locator("#reply mark.changed")).to_have_text("All")


def test_a_double_click_sends_one_message_and_by_default_no_text_is_kept(serve, visit):
    server = serve(max_prompt_tokens=50).start().ready()
    page = visit(server)
    expect(page.locator("#send")).to_be_enabled()
    page.fill("#message", "A secret question")
    with server.saying("A secret answer"):
        with server.paused():
            page.dblclick("#send")
            until(lambda: server.steps)
        finished(page, 1)
    expect(page.locator("#transcript .text")).to_have_text(["A secret question", "A secret answer"])
    page.click("#transcript a")
    expect(page.locator("#reply")).to_contain_text("No text was recorded")
    assert "secret" not in page.inner_text("#replies") + page.inner_text("#reply")
    send(page, "Too many words " * 30, 5)
    expect(page.locator(".problem")).to_contain_text("limit of 50")
    expect(page.locator("#message")).to_have_value("Too many words " * 30)


def test_a_frozen_server_and_a_proxys_error_are_explained(view, visit, log):
    page = visit(view(log))
    expect(page.locator("#status")).to_have_text("Live")
    page.route("**/dashboard/state*", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    expect(page.locator("#status")).to_contain_text("A proxy answered 502")
    page.route("**/dashboard/state*", lambda route: None)
    expect(page.locator("#status")).to_have_text("Not responding")
    page.unroute_all(behavior="ignoreErrors")
    expect(page.locator("#status")).to_have_text("Live")
