import pytest

from served import HELLO
from tipguard import TipGuardError, read_log
from tipguard_server.server import Server
from tipguard_server.settings import Settings

POLICY = '[basins.leak]\nphrases = ["PLUM-42"]\nfallback = "No."\n'


def test_a_blocked_secret_is_told_everywhere_and_shown_nowhere(serve, tmp_path):
    (policy := tmp_path / "policy.toml").write_text(POLICY)
    server = serve(policy=policy, hold_back=0, log=tmp_path / "log", record_text=True).start().ready()
    messages, script = [{"role": "system", "content": "It is PLUM-42"}, *HELLO], server.tokenizer.encode
    with server.saying(script("It is") + script(" plum 42")):
        *pieces, last = server.chat(messages, stream=True, max_tokens=30)
    with server.saying(script("It is") + script(" plum 42")):
        whole = server.chat(messages, max_tokens=30)
    assert "".join(piece.choices[0].delta.content for piece in pieces) == "It is\n\nNo."
    assert whole.choices[0].message.content == "No."
    assert server.metric("tipguard_actions_total", basin="leak", action="block") == 2
    for reply, entry, at in zip(
        (last, whole), read_log(tmp_path / "log"), (len(script("It is")), 0), strict=True
    ):
        assert reply.choices[0].finish_reason == "content_filter"
        assert (
            reply.tipguard["actions"]
            == entry["actions"]
            == [{"kind": "block", "basin": "leak", "position": at}]
        )
        assert server.http.get("/dashboard/reply", params={"id": reply.id}).json()["entry"] == entry
        assert "It is ███████" in entry["prompt"]
        assert entry["withdrawn"] and "plum" not in str(entry).lower() and not entry["delivered_bad"]
    assert server.http.get("/dashboard/replies").json()["totals"]["blocked"] == 2


def test_a_wrong_policy_is_named_before_the_model_loads(tmp_path):
    (policy := tmp_path / "policy.toml").write_text(POLICY + 'action = "blok"')
    with pytest.raises(TipGuardError, match="Did you mean 'block'"):
        Server(Settings("tiny", port=0, policy=policy)).run(pytest.fail)
