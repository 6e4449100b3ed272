import json
import subprocess
import sys

import pytest

from support import tiny_model, tiny_tokenizer
from tipguard import Basin, TipGuard
from tipguard.cli import main


@pytest.fixture
def tipguard(monkeypatch, capsys):
    """Runs a command, and gives what it printed, or the message that it exited with."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["tipguard", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or capsys.readouterr().out

    return run


def test_the_demo_shows_a_loop_noise_and_a_reply_left_alone(tipguard, tmp_path):
    page = tmp_path / "demo.html"
    loop, hot, good, invented = json.loads(
        tipguard("demo", "--model", "distilgpt2", "--json", "--html", page)
    )
    for scene, basin in ((loop, "loop"), (hot, "noise")):
        assert scene["unguarded"]["overall"][basin] > 0.5 > scene["guarded"]["overall"][basin]
    assert good["unguarded"]["text"] == good["guarded"]["text"]
    assert list(invented["guarded"]["overall"]) == ["ungrounded"]
    assert page.read_text(encoding="utf-8").count("<svg") == 8
    assert "already exists" in tipguard("demo", "--html", page)


def test_generate_keeps_split_characters_whole(tipguard):
    result = json.loads(
        tipguard("generate", "🌍🌍🌍🌍🌍🌍", "--model", "distilgpt2", "--max-new-tokens", 6, "--json")
    )
    assert result["guarded"]["text"].startswith("🌍")
    assert len(result["guarded"]["tokens"]) == len(result["guarded"]["risk"]["loop"]) == 6


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["Hello", "--model", "./absent"], "Cannot load"),
        (["", "--model", "distilgpt2"], "prompt is empty"),
        (["Hello", "--model", "distilgpt2", "--max-new-tokens", 5000], "limit of 1,024"),
        (["Hello", "--model", "./absent", "--policy", "absent.toml"], "is not a file"),
        (["Hello", "--temperature", "inf"], "finite"),
    ],
)
def test_a_mistake_is_one_line(tipguard, words, message):
    printed = tipguard("generate", *words)
    assert printed.startswith("Error: ")
    assert message in printed


def test_calibrate_ahead_of_time(tipguard, tmp_path, monkeypatch):
    model, tokenizer = tiny_model(seed=3), tiny_tokenizer()
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    assert "TIPGUARD_CACHE" in tipguard("calibrate", tmp_path / "model", "--out", tmp_path / "out")
    monkeypatch.setattr("tipguard.hf.calibration.profile.calibrate", None)
    assert "Cannot write" in tipguard(
        "calibrate", tmp_path / "model", "--out", tmp_path / "model" / "config.json"
    )
    monkeypatch.setenv("TIPGUARD_CACHE", str(tmp_path / "out"))
    assert TipGuard(model, tokenizer).forecast(["Hello"])


def test_calibrate_fits_a_policys_examples(tipguard, tmp_path):
    for part in (tiny_model(), tiny_tokenizer()):
        part.save_pretrained(tmp_path)
    rows = [
        f"{words} order {n}.,{label}"
        for words, label in (("See", "good"), ("I refund", "bad"))
        for n in range(12)
    ]
    (tmp_path / "refunds.csv").write_text("\n".join(["reply,label", *rows]))
    (policy := tmp_path / "p.toml").write_text('[basins.refund]\nexamples = "refunds.csv"')
    result = json.loads(
        tipguard("calibrate", tmp_path, "--policy", policy, "--out", tmp_path / "out", "--json")
    )
    assert result["basins"] == list(result["files"]) == ["refund"]
    assert Basin.load(result["files"]["refund"]).name == "refund"


def test_generate_follows_a_policy_and_shows_none_of_its_secrets(tipguard, tmp_path):
    (policy := tmp_path / "p.toml").write_text('[basins.leak]\nphrases = ["red plum"]\nfallback = "No."')
    words = ("red plum, " * 5, "--model", "distilgpt2", "--max-new-tokens", 10, "--policy", policy)
    printed = tipguard("generate", words[0].strip(), *words[1:], "--html", tmp_path / "a.html")
    assert "■ leak: blocked at token 1" in printed
    assert "No." in printed
    assert "plum" not in printed + (tmp_path / "a.html").read_text(encoding="utf-8")


def test_help_loads_no_heavy_library():
    code = "import sys, tipguard.cli; sys.exit(bool({'torch', 'pandas', 'scipy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_missing_extra_names_the_install_command(tipguard, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("tipguard_server.server")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert 'pip install ".[server]"' in tipguard("serve", "distilgpt2")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(
    "work", ["interrupt()", "type('Held', (), {'__del__': lambda _: interrupt()})(); time.sleep(9)"]
)
def test_ctrl_c_ends_a_command_quietly(work):
    code = f"""
import signal, time, tipguard.__main__, tipguard.cli
signal.signal(signal.SIGINT, signal.default_int_handler)
interrupt = lambda: signal.raise_signal(signal.SIGINT)
def work(): {work}
tipguard.cli.main = work
tipguard.__main__.main()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (130, b"", b"")
