"""Limits, clients that leave, and many clients at once."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from served import until
from tipguard_server import service


def send_raw(server, stream, length=None):
    """A request whose client can leave at any moment."""
    body = json.dumps({"prompt": "The bridge", "max_tokens": 100, "temperature": 0, "stream": stream})
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60)
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n"
    )
    connection.sendall((head + body).encode())
    return connection


def holds(server, count):
    until(lambda: len(server.service.jobs) == count)


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        (b" " * 20_001, 413, "body_too_large"),
        (iter([b" " * 8000] * 3), 413, "body_too_large"),
        (b'{"prompt":' + b"[" * 9000 + b"]" * 9000 + b"}", 400, "invalid_json"),
        (b'{"prompt": "\\ud800"}', 400, "invalid_json"),
        (b'{"prompt": "\xff"}', 400, "invalid_json"),
        (b"[]", 400, "invalid_json"),
        (b"", 400, "invalid_json"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "invalid_value"),
        (json.dumps({"prompt": [1] * 101}), 400, "context_length_exceeded"),
        (json.dumps({"prompt": "word " * 3000}), 400, "context_length_exceeded"),
        (json.dumps({"prompt": [1] * 100, "max_tokens": 61}), 400, "context_length_exceeded"),
    ],
    ids=lambda value: str(value)[:14],
)
def test_bad_bodies_never_reach_the_model(served, body, status, code):
    steps, response = served.steps, served.http.post("/v1/completions", content=body)
    assert (response.status_code, response.json()["error"]["code"], served.steps) == (status, code, steps)


def test_a_reply_may_fill_the_context(served):
    response = served.http.post(
        "/v1/completions", json={"prompt": [*range(1, 101)], "max_tokens": 60, "temperature": 0}
    )
    assert response.json()["usage"]["total_tokens"] == 160


def test_unknown_routes_answer_in_openais_shape(served):
    assert served.http.post("/v1/embeddings").json()["error"]["code"] == "not_found"
    assert served.http.get("/v1/completions").json()["error"]["code"] == "method_not_allowed"


def test_a_body_that_never_ends_is_given_up(served, monkeypatch):
    monkeypatch.setattr(service, "BODY_SECONDS", 0.05)
    with send_raw(served, False, length=999) as connection:
        assert b" 408 " in connection.recv(100)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_clients_that_leave_free_their_work(served, stream):
    holds(served, 0)
    steps = served.steps
    with served.paused():
        running = send_raw(served, stream)
        until(lambda: served.steps > steps)
        queued = [send_raw(served, stream) for _ in range(2)]
        holds(served, 3)
        with pytest.raises(openai.RateLimitError) as caught:
            served.chat()
        assert caught.value.response.headers["retry-after"]
        assert served.metric("tipguard_server_requests") == 3
        for connection in (running, *queued):
            connection.close()
        holds(served, 1)
    holds(served, 0)
    assert served.steps - steps <= 2


def test_concurrent_clients_get_their_own_answers(served):
    def ask(number):
        body = {"prompt": f"Number {number % 6}", "seed": number % 6, "max_tokens": 4}
        response = served.http.post("/v1/completions", json=body)
        while response.status_code == 429:
            until(lambda: len(served.service.jobs) < 3)
            response = served.http.post("/v1/completions", json=body)
        return response.json()["choices"][0]["text"]

    expected = [ask(number) for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(24))) == expected * 4
    assert len(set(expected)) == 6
