import openai
import pytest

from tipguard import TipGuardError
from tipguard_server.server import Server
from tipguard_server.settings import Settings

KEY = "a-key:with-a-colon"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_other_addresses_need_a_key(host, monkeypatch):
    monkeypatch.setattr("socket.create_server", pytest.fail)
    with pytest.raises(TipGuardError, match="needs an API key"):
        Server(Settings("tiny", host=host, port=0))


@pytest.mark.parametrize("key", ["", " ", "é"])
def test_unusable_keys_are_refused(key):
    with pytest.raises(TipGuardError, match="API key must"):
        Server(Settings("tiny", port=0, api_key=key))


def test_a_key_covers_all_but_the_health_check(serve):
    server = serve(api_key=KEY).start().ready()
    for path in ("/", "/static/main.js", "/dashboard/state", "/metrics", "/v1/models"):
        for wrong in ("", "Bearer", f"Bearer {KEY}x", "Basic !", KEY):
            assert server.http.get(path, headers={"Authorization": wrong}).status_code == 401
        assert server.http.get(path, headers={"Authorization": f"bearer {KEY}"}).status_code == 200
        assert (
            server.http.get(path, auth=("anyone", KEY), headers={"Host": "chat.example"}).status_code == 200
        )
    assert server.http.get("/healthz").status_code == 200
    assert server.chat().choices
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "navigate"}, 403),
        (
            {"Host": "rebound.example", "Origin": "http://rebound.example", "Sec-Fetch-Site": "same-origin"},
            403,
        ),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "[::1]"}, 200),
    ],
    ids=str,
)
def test_pages_from_other_origins_are_refused(served, headers, status):
    post = served.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers=headers)
    for response in (post, served.http.get("/dashboard/state", headers=headers)):
        assert response.status_code == status
        assert "access-control-allow-origin" not in response.headers


def test_a_link_may_lead_to_the_dashboard_but_no_page_may_frame_it(served):
    response = served.http.get("/", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"})
    assert response.status_code == 200
    assert "frame-ancestors 'none'" in response.headers["content-security-policy"]
