from tipguard_eval.harness.lab import Lab
from tipguard_eval.methods import grounding
from tipguard_eval.methods.entailment import claims, premise
from tipguard_eval.methods.grounding import Answered

SOURCE = "The mill was built in 1820 by Ann Reed. " + "Geese graze on the green all summer. " * 30


def answered(reply):
    question = "Who built the mill?"
    return Answered(SOURCE[:80], question, reply, [{"role": "user", "content": f"{SOURCE[:80]}\n{question}"}])


ROWS = [
    answered("The mill was built by Ann Reed."),
    answered("The mill was built by Zoltan Kovacs of Prague."),
]


def test_every_form_of_overlap_and_confidence_ranks_an_invention_worse(chat):
    readings = grounding.own_readings(
        type("Subject", (), dict(zip(("model", "tokenizer"), chat, strict=True))), ROWS
    )
    assert all(readings[0][form] < readings[1][form] for form in ("mean", "highest"))
    assert all(sound < invented for sound, invented in grounding.overlap(Lab(), ROWS).values())


def test_the_second_model_is_shown_each_claim_and_the_nearest_part_of_a_long_source():
    assert claims("Here it is:\n1. Ann built the mill. Yes.") == ["1. Ann built the mill."]
    shown = premise(SOURCE, "Ann built the mill.")
    assert "Ann Reed" in shown and len(shown.split()) < 120
