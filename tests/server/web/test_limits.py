"""Limits, clients that leave, and many clients at once."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from served import until
from support import tiny_model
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
    ],
    ids=lambda value: str(value)[:14],
)
def test_bad_bodies_never_reach_the_model(served, body, status, code):
    steps, response = served.steps, served.http.post("/v1/completions", content=body)
    assert (response.status_code, response.json()["error"]["code"], served.steps) == (status, code, steps)


@pytest.mark.parametrize(("prompt", "reply"), [(100, 60), (3, 120)])
def test_too_long_a_reply_is_cut_to_the_context_or_the_limit(served, prompt, reply):
    body = {"prompt": [*range(1, prompt + 1)], "max_tokens": 4096, "temperature": 0}
    response = served.http.post("/v1/completions", json=body).json()
    assert (response["usage"]["completion_tokens"], response["choices"][0]["finish_reason"]) == (
        reply,
        "length",
    )


def test_unknown_routes_answer_in_openais_shape(served):
    assert served.http.post("/v1/embeddings").json()["error"]["code"] == "not_found"
    assert served.http.get("/v1/completions").json()["error"]["code"] == "method_not_allowed"


def test_a_body_that_never_ends_is_given_up(served, monkeypatch):
    monkeypatch.setattr(service, "BODY_SECONDS", 0.05)
    with send_raw(served, False, length=999) as connection:
        assert b" 408 " in connection.recv(100)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_clients_that_leave_free_their_work(serve, stream):
    served = serve(max_batch=1, max_queue=2).start().ready()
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
        until(lambda: all(job.cancelled for job in served.service.jobs))
    holds(served, 0)
    assert served.steps - steps <= 2


@pytest.mark.parametrize("options", [{}, {"max_batch": 3, "cache_tokens": 176}], ids=str)
def test_clients_share_steps_and_get_the_answers_that_they_would_alone(serve, options):
    served = serve(max_queue=32, **options).start().ready()

    def ask(number):
        body = {"prompt": f"Number {number} " * (2 * number + 4), "seed": number, "max_tokens": 16 + number}
        body |= [{"temperature": 0}, {"top_k": 5, "presence_penalty": 1}, {"temperature": 1.5}][number % 3]
        return served.http.post("/v1/completions", json=body).json()["choices"][0]["text"]

    expected, alone = [ask(number) for number in range(6)], served.steps
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, [*range(6)] * 2)) == expected * 2
    assert len(set(expected)) == 6 and served.steps - alone < 1.5 * alone


def test_a_long_prompt_holds_up_no_short_one(serve):
    served = serve(max_batch=2)
    served.model = tiny_model(max_position_embeddings=1024)
    served.start().ready()

    def ask(prompt):
        return served.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 2}).json()["id"]

    with ThreadPoolExecutor(2) as pool, served.paused():
        long = pool.submit(ask, [*range(1, 1001)])
        until(lambda: served.steps)
        short = pool.submit(ask, [5, 6])
        until(lambda: len(served.service.engine._writers._running) == 2)
    served.service.monitor.flush()
    found = served.http.get("/dashboard/replies?order=newest").json()["replies"]
    assert [one["id"] for one in found] == [long.result(), short.result()]


def test_a_model_that_cannot_be_batched_is_served_one_reply_at_a_time(serve, caplog):
    served = serve()
    served.model = tiny_model("mamba", state_size=4)
    replies = served.start().ready().chat(n=2).choices
    assert replies[0].message.content == replies[1].message.content != ""
    assert "one at a time" in caplog.text
