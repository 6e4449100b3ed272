from pages import blocks


def test_the_pages_snippets_run(served, gpt, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", lambda name: gpt[0])
    names = {}
    code = "\n".join(blocks("docs/deploying.md") + blocks("docs/server.md"))
    exec(code.replace("http://127.0.0.1:8000", served.url), names)
    assert 'tipguard_replies_total{model="distilgpt2"}' in capsys.readouterr().out
    assert names["entry"]["length"] == 20
    assert "museum" not in (tmp_path / "events.jsonl").read_text()
    assert names["reply"].tipguard["mode"] == "steer"
