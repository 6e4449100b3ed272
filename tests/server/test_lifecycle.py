"""Starting and stopping."""

import logging
import os
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from typer.testing import CliRunner

from served import HELLO, chat_tokenizer, until
from support import tiny_model
from tipguard import TipGuardError, read_log
from tipguard.cli import app
from tipguard.hf.basin import Basin
from tipguard_server.generation import engine
from tipguard_server.server import Server
from tipguard_server.settings import Settings


@pytest.fixture
def command():
    """Runs `tipguard serve` in this thread, and puts back what it sets for the process."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    yield lambda *words: CliRunner().invoke(app, ["serve", *map(str, words)], catch_exceptions=False)
    logging.getLogger("tipguard").setLevel(logging.NOTSET)
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_it_is_healthy_only_once_the_guard_is_made(serve, monkeypatch):
    server, calibrating, done = serve(), threading.Event(), threading.Event()
    make = engine.prepare
    monkeypatch.setattr(engine, "prepare", lambda *a, **k: (calibrating.set(), done.wait(), make(*a, **k))[2])
    server.start()
    calibrating.wait(60)
    assert server.http.get("/healthz").status_code == 503
    assert server.metric("tipguard_server_ready") == 0
    with pytest.raises(openai.InternalServerError, match="calibrating"):
        server.chat()
    done.set()
    assert server.ready().http.get("/healthz").status_code == 200


def test_a_port_in_use_is_named(served):
    port = served.http.base_url.port
    with pytest.raises(TipGuardError, match=f"port {port}: Address already in use"):
        Server(Settings("tiny", port=port))


def test_a_failed_load_ends_the_command(command, tmp_path):
    with pytest.raises(TipGuardError, match="Cannot load"):
        command(tmp_path, "--port", 0)
    with pytest.raises(TipGuardError, match="Unknown basin"):
        command(tmp_path, "--port", 0, "--basin", tmp_path / "missing.safetensors")


def test_accepted_replies_finish_after_a_stop(serve):
    server = serve().start().ready()

    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.http.base_url.port)) != 0

    with ThreadPoolExecutor(2) as pool, server.paused():
        replies = [pool.submit(server.chat), pool.submit(lambda: list(server.chat(stream=True))[-1])]
        until(lambda: len(server.service.jobs) == 2)
        server.server.stop()
        until(refuses)
    assert [reply.result().choices[0].finish_reason for reply in replies] == ["length"] * 2


def test_the_command_serves_a_fitted_basin_until_sigterm(command, tmp_path, caplog):
    model, tokenizer, log = tiny_model(), chat_tokenizer(), tmp_path / "events.jsonl"
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)

    good, bad = ([f"{words} order {n}." for n in range(12)] for words in ("Let me check", "I will refund"))
    Basin.fit(model, tokenizer, name="refund", good=good, bad=bad).save(basin := tmp_path / "refund.basin")

    def be_a_client():
        url = until(lambda: re.search(r"API is at (\S+)", caplog.text), 120)[1]
        body = {"model": "bot", "messages": HELLO, "stream": True, "max_tokens": 60, "temperature": 0}
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
            try:
                response = http.send(http.build_request("POST", "/chat/completions", json=body), stream=True)
            finally:
                os.kill(os.getpid(), signal.SIGTERM)
            return list(filter(None, response.iter_lines()))

    with ThreadPoolExecutor(1) as pool:
        client = pool.submit(be_a_client)
        result = command(
            tmp_path, "--port", 0, "--name", "bot", "--mode", "watch", "--log", log, "--basin", basin
        )
    *_, last, done = client.result()
    (entry,) = read_log(log)
    assert (result.exit_code, done, entry["length"], entry["model"]) == (0, "data: [DONE]", 60, "bot")
    assert entry["id"] in last and '"mode":"watch"' in last
    assert '"refund"' in last and len(entry["risk"]["refund"]) == 60
    assert "Hello" not in log.read_text() + caplog.text
