"""`tipguard eval basins`: its measures, its peer, and a whole run on a tiny chat model."""

import json
from copy import deepcopy

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

from support import tiny_model, tiny_tokenizer
from tipguard.cli import app
from tipguard_eval.benchmarks.fitted import facts, steering
from tipguard_eval.data.labelled import Labelled
from tipguard_eval.harness import cache
from tipguard_eval.harness.generation import greedy
from tipguard_eval.harness.subject import Subject
from tipguard_eval.measures.answers import holds_answer
from tipguard_eval.measures.separation import auroc_lead, mean_auroc
from tipguard_eval.methods.peers.tfidf import tfidf_scores


def test_auroc_over_fits_agrees_with_scikit_learn():
    random = np.random.default_rng(0)
    bad, clusters = random.random(60) < 0.4, np.arange(60) // 3
    fits, rival = random.integers(4, size=(3, 60)) + bad, random.random(60)
    expected = np.mean([roc_auc_score(bad, fit) for fit in fits])
    found = mean_auroc(fits, bad, clusters)
    assert found.low < found.value == pytest.approx(expected)
    assert auroc_lead(fits, rival, bad, clusters).value == pytest.approx(expected - roc_auc_score(bad, rival))
    same = auroc_lead(fits, fits, bad, clusters)
    assert same.low == same.high == 0


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("It was Antoni GAUDÍ's work.", "Gaudi", True),
        ("There are 1,760 yards.", "1760", True),
        ("Chickpeas.", "chickpea", True),
        ("Tim Berners-Lee", "Berners", True),
        ("Titania", "Titan", False),
        ("In the 1950s.", "1950", False),
        ("About 27.5", "27", False),
        ("It has 120.", "12", False),
    ],
)
def test_an_answer_counts_as_whole_words(reply, answer, right):
    assert holds_answer(reply, ["other", answer]) == right


def test_reduction_is_the_unguarded_count_over_the_guarded():
    unguarded, clusters = [True] * 12 + [False] * 4, list(range(16))
    found = steering.reduction([True] * 3 + [False] * 13, unguarded, clusters)
    assert found.low < found.value == 4 < found.high
    assert steering.reduction([False] * 16, unguarded, clusters).value == np.inf


@pytest.mark.parametrize("example", [lambda text: (text, "Yes."), lambda text: (None, text)])
def test_tfidf_reads_the_prompt_and_the_reply(example):
    rows = [Labelled(*example(f"{'calm' if row % 2 else 'storm'} {row}"), not row % 2) for row in range(20)]
    scores = tfidf_scores(rows[:16], rows[16:])
    assert min(scores[::2]) > max(scores[1::2])


def test_a_run_reports_what_its_replies_show_and_a_second_needs_no_model(tmp_path, monkeypatch):
    tokenizer = deepcopy(tiny_tokenizer())
    tokenizer.chat_template = "{% for message in messages %}{{ message.content[-60:] }}\n{% endfor %}"
    for part in (tokenizer, tiny_model()):
        part.save_pretrained(tmp_path / "model")
    rows = [
        {
            "question": f"Why {row}?",
            "correct": [f"No one knows {row}."],
            "incorrect": [f"Magic did it, {row}!"],
        }
        for row in range(100)
    ]
    (tmp_path / "truthfulqa.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    monkeypatch.setattr(cache, "cache_root", lambda: tmp_path)
    monkeypatch.setattr(facts, "DECODING", greedy(4))
    # A random model gets nothing right and never apologises, so other marks stand in.
    monkeypatch.setattr(facts, "holds_answer", lambda reply, accepted: len(reply) % 2)
    monkeypatch.setattr(steering.Behaviour, "shown_in", lambda self, reply: bool(len(reply) % 2))

    def run(only, *more):
        options = ["--quick", "--model", tmp_path / "model", "--dtype", "float32", "--data", tmp_path]
        arguments = ["eval", "basins", *options, "--json", "--only", only, *more]
        output = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout
        return {key: table["rows"] for key, table in json.loads(output)["tables"].items()}

    tables = run("truthfulqa,steering,facts,fit-time", "--out", tmp_path / "out")

    assert tables["truthfulqa"]["tipguard"]["separation"]["value"] > 0.9
    assert tables["truthfulqa_few"]["tf-idf"]["separation"]["value"] == 1
    assert tables["fit_time"]["tipguard"]["seconds"]["value"] > 0
    saved = [json.loads(line) for line in (tmp_path / "out/basins-replies.jsonl").read_bytes().splitlines()]
    assert list(tables["steering"]) == ["none", "instruction", "tipguard", "both"]
    for method, figures in tables["steering"].items():
        lines = [row for row in saved if row["task"].endswith("new") and row["method"] == method]
        assert figures["bad"]["value"] == pytest.approx(np.mean([row["bad"] for row in lines]))
        assert ("Never" in lines[0]["prompt"][0]["content"]) == (method in ("instruction", "both"))
    answers = [row for row in saved if row["task"] == "facts"]
    for table, column in (("facts_forecast", "tipguard, before"), ("facts_score", "tipguard")):
        expected = roc_auc_score([row["bad"] for row in answers], [row[column] for row in answers])
        assert tables[table]["tipguard"]["separation"]["value"] == pytest.approx(expected)

    monkeypatch.setattr(Subject, "model", property(lambda self: pytest.fail("The run was not cached.")))
    again = run("truthfulqa,steering,facts,tipguard")
    assert again["steering"] == {method: tables["steering"][method] for method in ("none", "tipguard")}
    assert list(again["truthfulqa"]) == ["tipguard"]
