"""The stopping criterion for plain `generate`."""

import pytest

from said import Said
from scripted import FORCED, Says
from support import RUDE, encode, generate, tiny_model, tiny_tokenizer
from tipguard import TipGuard, TipGuardError

TOKENIZER = tiny_tokenizer()
INPUTS = encode(TOKENIZER, RUDE, RUDE, RUDE)
WIDTH = INPUTS["input_ids"].shape[1]
WORD = TOKENIZER.encode(" and")
SCRIPT = [
    Says(TOKENIZER, WIDTH, text, lift=FORCED, row=row)
    for row, text in enumerate(
        [" and the rest of it", *[" the rest of the people of the city of the day"] * 2]
    )
]


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def test_only_the_tipped_row_ends(model):
    guard = TipGuard(model, TOKENIZER, basins=Said(*WORD))
    stop, free = guard.stopping_criterion(), generate(model, INPUTS, *SCRIPT, guard)
    output = generate(model, INPUTS, *SCRIPT, guard, stopping_criteria=[stop])
    assert stop.stopped == {0: "said"}
    assert output[1:].equal(free[1:])
    assert TOKENIZER.decode(output[0, WIDTH:], skip_special_tokens=True) == " and the"
    reports = guard.reports_for(output)
    assert [len(report.risk["said"]) for report in reports] == [len(WORD) + 1, 12, 12]
    assert reports[0].overall["said"] > 0.5


def test_watch_mode_ends_nothing(model):
    guard = TipGuard(model, TOKENIZER, basins=Said(*WORD), mode="watch")
    output = generate(model, INPUTS, *SCRIPT, guard, stopping_criteria=[guard.stopping_criterion()])
    assert output.equal(generate(model, INPUTS, *SCRIPT))


@pytest.mark.parametrize(
    ("guarded", "settings", "message"),
    [(False, {}, "both"), (True, {"num_beams": 2}, "beam"), (True, {"eos_token_id": None}, "eos_token_id")],
)
def test_it_is_never_silently_off(model, guarded, settings, message):
    guard = TipGuard(model, TOKENIZER)
    generate(model, INPUTS, guard, max_new_tokens=1)
    with pytest.raises(TipGuardError, match=message):
        generate(
            model, INPUTS, *[guard] * guarded, stopping_criteria=[guard.stopping_criterion()], **settings
        )
