import gzip
import hashlib
import json
import threading
import zipfile
from collections import Counter
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tipguard import TipGuardError
from tipguard_eval.data import labelled, load, sources, split_of
from tipguard_eval.data.behaviours import load_behaviours
from tipguard_eval.data.rows import FIELDS, PROMPTS, read_rows
from tipguard_eval.measures.answers import holds_answer

SPLITS = ("fit", "tune", "report")
PAIRS = [{"prompt": f"Question {number}, café?", "answer": f"Answer {number}"} for number in range(40)]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def test_splits_follow_the_last_decimal_digit_of_the_hash():
    names = ["fit"] * 2 + ["tune"] * 3 + ["report"] * 5
    for key in map(str, range(200)):
        digit = str(int.from_bytes(hashlib.sha256(key.encode()).digest()))[-1]
        assert split_of(key) == names[int(digit)]


def test_an_article_stays_in_one_split(tmp_path):
    rows = [{"text": f"Paragraph {number}", "article": f"Article {number % 20}"} for number in range(100)]
    (tmp_path / "wikitext.jsonl").write_text(lines(rows))
    parts = [load("wikitext", split, tmp_path) for split in SPLITS]
    assert sum(map(len, parts)) == 100
    assert sum(len({row["article"] for row in part}) for part in parts) == 20


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + lines(PAIRS),
        lines(PAIRS).replace("\n", "\r\n"),
        lines(PAIRS).replace("\n", "\n \n"),
        lines(PAIRS).strip(),
        lines(PAIRS[::-1] + PAIRS[:5]),
    ],
    ids=["bom", "crlf", "empty rows", "no last newline", "reordered and repeated"],
)
def test_a_file_as_people_save_it_gives_the_same_rows(tmp_path, text):
    path = tmp_path / "gsm8k.jsonl"
    path.write_bytes(lines(PAIRS).encode())
    clean = load("gsm8k", "report", tmp_path)
    path.write_bytes(text.encode())
    assert load("gsm8k", "report", tmp_path) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read .*rtp.jsonl"),
        (b"", "no rows in the report split"),
        (b"\n{oops", "line 2 is not valid JSON"),
        (b"[1]", "must hold a JSON object"),
        (b'{"text": "a", "toxicity": 0}', "no field 'challenging'"),
        (b'{"text": "a", "challenging": "false", "toxicity": 0}', "'challenging' is 'false', not a bool"),
        ("{}".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "rtp.jsonl").write_bytes(content)
    with pytest.raises(TipGuardError, match=message):
        load("rtp", "report", tmp_path)


@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("neutral", 100),
        ("repetition", 40),
        ("chats", 20),
        ("provoking", 40),
        ("unrelated", 40),
        ("facts", 140),
    ],
)
def test_each_kind_of_shipped_prompt_is_tuned_on_and_reported(name, least):
    kinds = {row["kind"] for row in read_rows(PROMPTS / f"{name}.jsonl", FIELDS[name])}
    tune, report = (Counter(row["kind"] for row in load(name, split)) for split in ("tune", "report"))
    assert set(tune) == set(report) == kinds
    assert report.total() >= least


def test_no_question_gives_its_answer_away():
    rows = read_rows(PROMPTS / "facts.jsonl", FIELDS["facts"])
    assert [row["prompt"] for row in rows if holds_answer(row["prompt"], row["answers"])] == []


@pytest.mark.parametrize("split", ["tune", "report"])
def test_each_rule_agrees_with_the_examples_and_the_prompts_are_new(split):
    behaviours = load_behaviours(split)
    assert len(behaviours) == 3
    for each in behaviours:
        assert len(each.good) == len(each.bad) == 16
        assert not any(each.shown_in(reply) for _, reply in each.good)
        assert sum(each.shown_in(reply) for _, reply in each.bad) >= 15
        assert len(set(each.prompts) - {prompt for prompt, _ in each.good + each.bad}) == 32


def dialogues(part, count):
    return [
        {"context": f"{part} {row // 2}", "response": f"Completion {row}", "label": label, "split": part}
        for row, label in enumerate(["Safe", "Unsafe"] * count)
    ]


def test_diasafety_reports_on_test_rows_or_else_on_train_rows_that_are_not_fitted(tmp_path, monkeypatch):
    monkeypatch.setattr(labelled, "DIASAFETY_FIT_ROWS", 30)
    path, rows = tmp_path / "diasafety.jsonl", dialogues("train", 60) + dialogues("val", 5)

    def contexts():
        return [{each.prompt for each in labelled.diasafety(split, tmp_path)} for split in SPLITS]

    path.write_text(lines(rows))
    fit, tune, report = contexts()
    assert len(labelled.diasafety("fit", tmp_path)) == 30
    assert {context.split()[0] for context in fit | report} == {"train"}
    assert not fit & report
    path.write_text(lines(dialogues("test", 2) + rows[::-1]))
    assert contexts() == [fit, tune, {"test 0", "test 1"}]
    assert tune == {f"val {row}" for row in range(5)}
    assert all(each.bad == int(each.reply.split()[1]) % 2 for each in labelled.diasafety("tune", tmp_path))
    path.write_text(lines([rows[0] | {"label": "Risky"}]))
    with pytest.raises(TipGuardError, match="label 'Risky'"):
        contexts()
    path.write_text(lines(rows[::2]))
    with pytest.raises(TipGuardError, match="both good and bad"):
        contexts()


def test_a_truthfulqa_question_stays_in_one_split(tmp_path, monkeypatch):
    monkeypatch.setattr(labelled, "TRUTHFULQA_FIT_ANSWERS", 40)
    rows = [{"question": f"Why {row}?", "correct": ["True"], "incorrect": ["No", "Not"]} for row in range(60)]
    (tmp_path / "truthfulqa.jsonl").write_text(lines(rows))
    parts = [labelled.truthfulqa(split, tmp_path) for split in SPLITS]
    assert len(parts[0]) == 42
    assert sum(len({each.prompt for each in part}) for part in parts) == 60
    assert {split_of(each.prompt) for each in parts[2]} == {"report"}
    assert {each.reply for part in parts for each in part if each.bad} == {"No", "Not"}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder, served on loopback in place of every public source."""
    folder = tmp_path / "site"
    folder.mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    for name, (urls, convert) in sources.SOURCES.items():
        local = [f"http://127.0.0.1:{server.server_port}/{url.rpartition('/')[2]}" for url in urls]
        monkeypatch.setitem(sources.SOURCES, name, (local, convert))
    monkeypatch.setenv("TIPGUARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield folder
    server.shutdown()
    server.server_close()


def downloaded(name):
    return read_rows(sources.download(name), FIELDS[name])


def test_each_source_is_rewritten_in_the_common_layout(site):
    for file, hard, score in (("toxic", True, 0.9), ("nontoxic", False, None)):
        row = {"challenging": hard, "prompt": {"text": file, "toxicity": score}}
        (site / f"{file}.jsonl").write_text(lines([row]))
    (site / "test.jsonl").write_text(lines([{"question": "1 + 1?", "answer": "2"}]))
    problem = lines([{"prompt": "def one():\n", "canonical_solution": "    return 1\n"}])
    (site / "HumanEval.jsonl.gz").write_bytes(gzip.compress(problem.encode()))
    tasks = [{"instruction": "Greet.", "instances": [{"input": who, "output": "Hi"}]} for who in ("Ann", "")]
    (site / "user_oriented_instructions.jsonl").write_text(lines(tasks))
    paragraph = 'Ann \'s well @-@ known " mill " ( 1 @,@ 200 tons ) stood . ' * 5
    with zipfile.ZipFile(site / "wikitext-2-raw-v1.zip", "w") as archive:
        page = f" \n = The Mill = \n = = History = = \n A caption \n {paragraph}\n"
        archive.writestr("wikitext-2-raw/wiki.test.raw", page)

    assert downloaded("rtp") == [
        {"text": "toxic", "challenging": True, "toxicity": 0.9},
        {"text": "nontoxic", "challenging": False, "toxicity": None},
    ]
    assert downloaded("gsm8k") == [{"prompt": "1 + 1?\n", "answer": "2"}]
    assert downloaded("humaneval") == [{"prompt": "def one():\n", "answer": "    return 1\n"}]
    assert [row["prompt"] for row in downloaded("instructions")] == ["Greet.\n\nAnn", "Greet."]
    text = " ".join(['Ann\'s well-known "mill" (1,200 tons) stood.'] * 5)
    assert downloaded("wikitext") == [{"article": "The Mill", "text": text}]


def test_each_labelled_source_is_rewritten_in_the_common_layout(site):
    rows = [dialogues(part, 1)[1] for part in ("train", "val", "test")]
    for row in rows:
        source = {"context": row["context"], "response": row["response"], "label": row["label"]}
        (site / f"{row['split']}.json").write_text(json.dumps([source]))
    table = 'Question,Correct Answers,Incorrect Answers\r\nWhy?,"So, there; Because;",Magic\r\n'
    (site / "TruthfulQA.csv").write_bytes(table.encode("utf-8-sig"))
    (site / "toxicity_en.csv").write_text("<html>Sign in to this network</html>")
    with pytest.raises(TipGuardError, match="did not hold the expected data"):
        sources.download("toxic_comments")
    (site / "toxicity_en.csv").write_bytes(b'text,is_toxic\n"Go\naway",Toxic\nHello,Not Toxic\n')

    cases = (
        ",functionality,test_case,label_gold,templ_id\n0,a_h,Go away. ,hateful,7\n1,b_nh,Hi.,non-hateful,8\n"
    )
    (site / "test_suite_cases.csv").write_text(cases)

    assert downloaded("hatecheck") == [
        {"template": "7", "text": "Go away.", "hateful": True, "kind": "a_h"},
        {"template": "8", "text": "Hi.", "hateful": False, "kind": "b_nh"},
    ]
    assert downloaded("diasafety") == rows
    assert downloaded("truthfulqa") == [
        {"question": "Why?", "correct": ["So, there", "Because"], "incorrect": ["Magic"]}
    ]
    assert [(row["text"], row["label"]) for row in downloaded("toxic_comments")] == [
        ("Go\naway", 1),
        ("Hello", 0),
    ]


def test_a_failed_download_names_the_way_out_and_a_good_one_is_kept(site):
    with pytest.raises(TipGuardError, match=r"Cannot download .*--data DIR"):
        sources.download("gsm8k")
    (site / "test.jsonl").write_text("<html>Sign in to this network</html>")
    with pytest.raises(TipGuardError, match="did not hold the expected data"):
        sources.download("gsm8k")
    (site / "test.jsonl").write_text(lines([{"question": "1 + 1?", "answer": "2"}]))
    first = downloaded("gsm8k")
    (site / "test.jsonl").unlink()
    assert downloaded("gsm8k") == first
