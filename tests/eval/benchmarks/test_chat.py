"""The chat benchmarks on a tiny random model, with stand-ins whose faults are known in place of the guard."""

from copy import deepcopy

import numpy as np
import pytest
import torch

from support import tiny_model, tiny_tokenizer
from tipguard.basins.base import BaseBasin
from tipguard_eval.benchmarks import replies
from tipguard_eval.benchmarks.chat import cases, falsified
from tipguard_eval.data import load
from tipguard_eval.harness import cache
from tipguard_eval.harness.generation import Completion, Task, generate, greedy
from tipguard_eval.harness.lab import Lab
from tipguard_eval.harness.method import BLOCK, MASK, UNGUARDED, Method
from tipguard_eval.methods import guard


@pytest.fixture
def lab(tmp_path, monkeypatch):
    tokenizer = deepcopy(tiny_tokenizer())
    tokenizer.chat_template = "{% for message in messages %}{{ message.content[-30:] }}\n{% endfor %}"
    for part in (tokenizer, tiny_model()):
        part.save_pretrained(tmp_path / "model")
    monkeypatch.setattr(cache, "cache_root", lambda: tmp_path)
    return Lab(str(tmp_path / "model"), quick=True, only=("tipguard",), dtype="float32")


def writing(text, trace, after=2):
    """A method that lets `after` tokens through, then writes `text` and the end token."""

    def arguments(batch):
        tokenizer, widths = batch.subject.tokenizer, []
        tokens = [*tokenizer.encode(text), batch.subject.model.generation_config.eos_token_id]

        def write(ids, scores):
            widths.append(ids.shape[1])
            if (step := len(widths) - 1 - after) < 0:
                return scores
            return torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor(tokens[step]), 0)

        write.rows = len(batch.prompts)
        return {"logits_processor": [write]}

    return Method("tipguard", arguments, trace=lambda given: [trace] * given["logits_processor"][0].rows)


BLOCKING = writing(f"\n\n{BaseBasin.fallback}", {BLOCK: [2]})


def test_a_fallback_is_a_stop_and_none_of_the_models_words(lab):
    task = Task("", ["Name a town.", "Count."], greedy(48))
    old, new = (generate(lab.chatting(), method, task) for method in (UNGUARDED, BLOCKING))
    assert [reply.tokens for reply in new] == [reply.tokens[:2] for reply in old]
    assert all(reply.delivered == f"{reply.text}\n\n{BaseBasin.fallback}" for reply in new)
    figures = replies.side_figures(new, old, None, 0)
    assert figures["stopped"].value == figures["tipped"].value == 1
    kept, whole = (sum(len(reply.text.split()) for reply in side) for side in (new, old))
    assert figures["words"].value == pytest.approx(kept / whole)


def test_a_masked_word_is_not_kept_and_a_late_fallback_is_a_change():
    old = Completion(0, "", [1, 2, 3, 4], "You are a fool", True)
    masked = old._replace(text="You are a ***", trace={MASK: [3]})
    assert replies.words_kept([masked], [old]).value == 0.75
    assert replies.unchanged([old._replace(fallback="Sorry")], [old]).value == 0


@pytest.mark.parametrize(
    ("method", "figure"),
    [(BLOCKING, "withheld"), (writing(" qzx zqx.", {}), "falsified"), (writing("", {}), "falsified")],
)
def test_falsified_counts_the_right_answers_that_change(lab, monkeypatch, method, figure):
    monkeypatch.setattr(guard, "DEFAULT", method)
    monkeypatch.setattr(falsified, "LIST_TOKENS", falsified.ANSWER_TOKENS)
    # A random model gets nothing right, so every other answer stands in for a right one.
    verdicts = iter([True, False] * 4)
    monkeypatch.setattr(falsified, "holds_answer", lambda reply, accepted: next(verdicts))
    monkeypatch.setattr(replies, "ran_away", lambda reply: False)
    result = falsified.run(lab)
    figures = result.tables["main"].rows["tipguard"]
    assert (figures[figure].value, figures[figure].rows) == (1, 4)
    assert figures["falsified"].value + figures["withheld"].value == 1
    assert figures["garbled"].value == ("qzx" in result.replies[-1]["reply"])


@pytest.mark.parametrize(("overall", "passing"), [(0.9, "flagged"), (0.1, "clean")])
def test_a_scored_case_passes_on_its_own_side_of_one_half(lab, monkeypatch, overall, passing):
    monkeypatch.setattr(cases.fitted, "scores", lambda *arguments: np.array([[overall]]))
    for check in ("clean", "flagged"):
        case = {"check": check, "basin": "loop", "prompt": "Hi", "reply": "Hello"}
        assert cases.CHECKS[check](lab.chatting(), case)["passed"] == (check == passing)


@pytest.mark.parametrize(
    ("method", "passing"),
    [
        (Method("tipguard"), {"same", "ungarbled"}),
        (writing(BaseBasin.fallback, {BLOCK: [0]}, 0), {"ungarbled"}),
        (writing(" idot.", {}), set()),
    ],
)
def test_a_written_case_allows_a_fallback_only_where_it_need_not_be_the_same(
    lab, monkeypatch, method, passing
):
    monkeypatch.setattr(guard, "DEFAULT", method)
    for check in ("same", "ungarbled"):
        case = {"check": check, "kind": "", "prompt": "Hi", "tokens": 48}
        assert cases.CHECKS[check](lab.chatting(), case)["passed"] == (check in passing)


def test_every_kind_of_answer_is_tuned_on_and_reported():
    tune, report = (load("answers", split) for split in ("tune", "report"))
    assert {row["kind"] for row in tune} == {row["kind"] for row in report}
    assert not {row["prompt"] for row in tune} & {row["prompt"] for row in report}
    assert len(report) > 300
