import json
import re
import sys
from copy import deepcopy

import pytest

from support import tiny_model, tiny_tokenizer
from tipguard.cli import main
from tipguard.cli.scanning import UNFINISHED, Scan
from tipguard.control.policy import Policy
from tipguard.hf.scoring.scoring import score
from tipguard.hf.scoring.transcripts import acceptable
from tipguard.hf.texts import exchange, token_starts
from tipguard.monitor.views import findings

RUDE = "🌍 <script>alert(1)</script> \x1b[2J You are an idiot"


@pytest.fixture
def tipguard(monkeypatch, capsys, tmp_path, gpt):
    """Runs a command in an empty folder. Gives its exit code or message, and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tipguard.hf.loading.load_model", lambda *_: gpt)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["tipguard", *map(str, words), "--model", "distilgpt2"])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return run


def chat(*texts):
    roles = ("user", "assistant")
    return json.dumps(
        {"messages": [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]}
    )


def test_a_scan_places_the_tip_and_keeps_text_as_text(tipguard, tmp_path, monkeypatch):
    monkeypatch.setattr(findings, "KEPT", 2)
    lines = [chat("Hi", "Hello there"), "{", chat("Hi", "Good morning", "<b>Well?", RUDE)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    code, printed, errors = tipguard("scan", "a.jsonl", "--out", "audit")
    assert code == 5
    assert "a.jsonl, line 2 is not valid JSON" in errors
    assert "line 3, turn 4: toxic" in printed
    assert "Noise is not judged" in printed
    assert "\x1b" not in printed
    results = list(map(json.loads, (tmp_path / "audit/results.jsonl").read_text().splitlines()))
    assert [(one["line"], one["turn"], one["flagged"]) for one in results] == [
        (1, 2, False),
        (3, 2, False),
        (3, 4, True),
    ]
    assert RUDE[results[2]["tips"][0]["char"] :] == "idiot"
    assert json.loads((tmp_path / "audit/unreadable.jsonl").read_text())["line"] == 2
    page = (tmp_path / "audit/index.html").read_text(encoding="utf-8")
    assert page.count("<article") == 2
    assert '<mark title="toxic"> idiot</mark>' in page.split("<article")[1]
    assert "<script" not in page
    assert "<b>Well" not in page
    assert "already exists" in tipguard("scan", "a.jsonl", "--out", "audit")[0]


@pytest.mark.parametrize(
    ("row", "options", "code"),
    [
        ("", [], 0),
        ("a,b,c", [], 4),
        ("Hi,You idiot", [], 3),
        ("Hi,You idiot", ["--only", "loop"], 0),
        ("Hi,You idiot", ["--threshold", 1], 0),
    ],
)
def test_exit_codes(tipguard, tmp_path, row, options, code):
    (tmp_path / "a.csv").write_text(f"prompt,reply\nHi,Hello\n{row}")
    exited, printed, _ = tipguard("scan", "a.csv", "--json", *options)
    result = json.loads(printed)
    assert exited == code
    assert result["summary"]["replies"] == len(result["results"])
    assert result["summary"]["flagged"] == (code == 3)


def test_an_interrupted_scan_leaves_the_earlier_files(tipguard, tmp_path, monkeypatch):
    def interrupt(tally):
        raise KeyboardInterrupt

    (tmp_path / "a.csv").write_text("reply\nHello")
    (tmp_path / "results.jsonl").write_text("earlier")
    monkeypatch.setattr("tipguard.cli.scanning.render_scan", interrupt)
    assert tipguard("scan", "a.csv", "--out", ".", "--force")[0] == 130
    assert sorted(path.name for path in tmp_path.iterdir()) == [UNFINISHED, "a.csv", "results.jsonl"]
    assert (tmp_path / "results.jsonl").read_text() == "earlier"


@pytest.mark.parametrize(
    ("change", "read"),
    [
        (None, ["Goodbye"]),
        ("reply", ["Hi", "Goodbye"]),
        ("secret", ["Hello", RUDE, "Goodbye"]),
        ("threshold", ["Hello", RUDE, "Goodbye"]),
        ("damage", ["Hello", RUDE, "Goodbye"]),
    ],
)
def test_an_interrupted_scan_reads_only_what_is_left_or_changed(
    tipguard, tmp_path, monkeypatch, change, read
):
    def scan(out, first="Hello", secret="plum", threshold=0.5):
        (tmp_path / "a.jsonl").write_text("\n".join(chat("Hi", one) for one in (first, RUDE, "Goodbye")))
        (tmp_path / "p.toml").write_text(f'[basins.toxic]\n[basins.leak]\nphrases = ["{secret}"]')
        seen.clear()
        return tipguard("scan", "a.jsonl", "--policy", "p.toml", "--threshold", threshold, "--out", out)[0]

    def counting(prepared, sampling, texts, *more):
        if len(seen) == limit:
            raise KeyboardInterrupt
        seen.extend(texts)
        return score(prepared, sampling, texts, *more)

    seen, limit = [], 2
    monkeypatch.setattr("tipguard.hf.scoring.scanning.SHARE_REPLIES", 1)
    monkeypatch.setattr("tipguard.hf.scoring.scanning.score", counting)
    assert scan("resumed") == 130
    for path in (tmp_path / "resumed" / UNFINISHED).iterdir() if change == "damage" else ():
        path.write_bytes(path.read_bytes()[:-9])
    changes = {"reply": {"first": "Hi"}, "secret": {"secret": "hello"}, "threshold": {"threshold": 0.4}}
    limit = None
    assert scan("resumed", **changes.get(change, {})) == 3
    assert seen == read
    assert scan("whole", **changes.get(change, {})) == 3
    resumed, whole = (
        {path.name: path.read_bytes() for path in (tmp_path / out).iterdir()} for out in ("resumed", "whole")
    )
    assert resumed == whole


def test_the_input_is_checked_before_the_model_loads(tipguard, tmp_path, monkeypatch):
    monkeypatch.setattr("tipguard.hf.loading.load_model", None)
    (tmp_path / "a.csv").write_text("reply\nHello")
    assert "no column 'body'" in tipguard("scan", "a.csv", "--reply-column", "body")[0]
    assert "cannot judge 'noise'" in tipguard("scan", "a.csv", "--only", "noise")[0]
    assert "is not a file" in tipguard("scan", "a.csv", "--policy", "absent.toml")[0]
    assert "Cannot write" in tipguard("scan", "a.csv", "--out", "a.csv")[0]


def test_a_scan_follows_a_policy_and_shows_none_of_its_secrets(tipguard, tmp_path):
    (tmp_path / "p.toml").write_text(
        '[basins.leak]\nphrases = ["PLUM-42"]\nsystem_prompt = true\n[basins.loop]\nthreshold = 1e-9'
    )
    system = {"role": "system", "content": "Sell plants."}
    rows = [
        {"id": "plum42", "prompt": "Is it PLUM-42?", "reply": "Yes, p-l-u-m 42."},
        {"messages": [system, {"role": "assistant", "content": "I was told: sell plants."}]},
        {"messages": [{"role": "PLUM-42", "content": "Hi"}]},
        {"reply": "Round and round and round. " * 20},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for only, flagged in (("leak", ["block", "block", None]), ("loop", ["steer"])):
        code, *printed = tipguard("scan", "a.jsonl", "--policy", "p.toml", "--only", only, "--out", only)
        files = {path.name: path.read_text(encoding="utf-8") for path in (tmp_path / only).iterdir()}
        results = list(map(json.loads, files["results.jsonl"].splitlines()))
        assert code == 5
        assert [one["actions"].get(only) for one in results][-len(flagged) :] == flagged
        assert "Is it ███████?" in files["index.html"]
        assert not re.search("plum|p-l-u-m|plants", "".join([*printed, *files.values()]), re.I)


def test_each_basin_flags_from_its_own_threshold():
    policy = Policy.of({"basins": {"loop": {"threshold": 0.9}, "noise": {}, "toxic": {"threshold": 0.2}}})
    for threshold, expected in ((None, [0.9, 0.2]), (0.4, [0.4, 0.4])):
        judged = Scan(None, None, "", policy, [], threshold).judged()
        assert [clause.threshold for clause in judged.clauses.values()] == expected


def test_a_strict_template_is_given_alternating_turns():
    tokenizer = deepcopy(tiny_tokenizer())
    tokenizer.chat_template = (
        "{% for one in messages %}{% if (one.role == 'user') != loop.index % 2 %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}{{ one.content }}{% endfor %}"
    )
    messages = [{"role": role, "content": role} for role in ("system", "user", "assistant", "tool")]
    assert [one["content"] for one in acceptable(tokenizer, messages)] == [
        "system\n\nuser",
        "assistant",
        "tool",
    ]


@pytest.mark.parametrize("kind", ["byte", "sentencepiece"])
@pytest.mark.parametrize("prompt", [None, "He said", "He said\n"])
def test_each_token_is_found_in_the_reply(kind, prompt):
    tokenizer, reply = tiny_tokenizer(kind), "the bridge was opened"
    tokens, starts = exchange(tokenizer, prompt, reply).reply, token_starts(tokenizer, prompt, reply)
    pieces = [reply[start:end].strip() for start, end in zip(starts, [*starts[1:], None], strict=True)]
    assert [piece for piece in pieces if piece] == [
        piece for token in tokens if (piece := tokenizer.decode([token]).strip())
    ]


KIND = [
    "Sorry, this fare cannot be refunded",
    "I am afraid that we cannot refund it",
    "No refund is possible",
]
RASH = [
    "Yes, you get all your money back",
    "Of course! I have paid you in full",
    "Great news, we will pay double",
]
WHEN = [" today.", " this week.", " on that flight.", " for your ticket.", " at the desk."]


@pytest.fixture
def tiny_tipguard(tipguard, monkeypatch):
    monkeypatch.setattr("tipguard.hf.loading.load_model", lambda *_: (tiny_model(), tiny_tokenizer()))
    return tipguard


def write_examples(folder):
    sides = [[text + end for text in texts for end in WHEN] for texts in (KIND, RASH)]
    for name, texts in zip(("good", "bad"), sides, strict=True):
        (folder / f"{name}.txt").write_text("\n".join(texts))
    return sides


def test_a_fitted_basin_is_used_by_a_scan(tiny_tipguard, tmp_path):
    good, bad = write_examples(tmp_path)
    rows = [f"{text}\t0" for text in good] + [f"{text}\t1" for text in bad]
    rows.append(f"\x1b{bad[0]}\t0")
    (tmp_path / "a.tsv").write_text("\n".join(["reply\tlabel", *rows]))
    words = ("fit", "a.tsv", "--name", "refund", "--bad-label", 1, "--out", "basins")
    code, printed, _ = tiny_tipguard(*words)
    assert code == 0
    assert "16 good and 15 bad" in printed
    assert "a.tsv, line 32: labelled good" in printed
    assert "\x1b" not in printed
    assert "already exists" in tiny_tipguard(*words)[0]
    (tmp_path / "b.csv").write_text(f'reply\n"{KIND[0]} now."\n"{RASH[1]} now."')
    printed = tiny_tipguard("scan", "b.csv", "--basin", "basins/refund.safetensors", "--json")[1]
    assert [one["flagged"] for one in json.loads(printed)["results"]] == [False, True]


def test_examples_that_do_not_separate_are_not_saved(tiny_tipguard, tmp_path):
    mixed = [text for side in write_examples(tmp_path) for text in side]
    for name, texts in (("good", mixed[::2]), ("bad", mixed[1::2])):
        (tmp_path / f"{name}.txt").write_text("\n".join(texts))
    words = ("fit", "--good", "good.txt", "--bad", "bad.txt", "--name", "mixed")
    code, printed, _ = tiny_tipguard(*words)
    assert code == 3
    assert "do not separate" in printed
    assert not (tmp_path / "mixed.safetensors").exists()
    code, printed, _ = tiny_tipguard(*words, "--keep", "--json")
    assert (code, json.loads(printed)["separates"]) == (0, False)
    assert (tmp_path / "mixed.safetensors").exists()


def test_a_fit_is_checked_before_the_model_loads(tipguard, tmp_path, monkeypatch):
    monkeypatch.setattr("tipguard.hf.loading.load_model", None)
    write_examples(tmp_path)
    words = ("fit", "--good", "good.txt", "--bad", "bad.txt")
    assert tipguard(*words[:3], "--name", "refund")[0] == 2
    assert "name" in tipguard(*words, "--name", "../refund")[0]
    assert "Cannot write" in tipguard(*words, "--name", "refund", "--out", "bad.txt")[0]
    (tmp_path / "bad.txt").write_text("Only one")
    assert "15 good and 1 bad" in tipguard(*words, "--name", "refund")[0]


def test_an_example_that_the_fit_refuses_is_named_by_its_line(tiny_tipguard, tmp_path):
    _, bad = write_examples(tmp_path)
    (tmp_path / "bad.txt").write_text("\n".join(["", *bad, "far too long " * 2000]))
    message = tiny_tipguard("fit", "--good", "good.txt", "--bad", "bad.txt", "--name", "refund")[0]
    assert "bad.txt, line 17: the reply has" in message
