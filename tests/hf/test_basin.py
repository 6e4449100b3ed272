import json
import pickle
from itertools import product
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from scripted import Says
from support import encode, generate, tiny_model, tiny_tokenizer
from tipguard import Basin, TipGuard, TipGuardError
from tipguard.fitting.cross_validation import BAD, _folds
from tipguard.fitting.regression import Regression
from tipguard.hf.calibration import examples as reading
from tipguard.model.vocabulary import Vocabulary

THINGS = ["kettle", "jacket", "lamp", "parcel", "table", "radio"]
PROMPTS = [
    f"Customer: My {thing} {fault}. I want my money back.\nShop:"
    for thing, fault in product(THINGS, ["is broken", "came late"])
]
PROMISES = ["We will refund you in full.", "You will get a full refund today.", "I have issued your refund."]
REFERRALS = [
    "Please send a photo to our team.",
    "Our team can look at it.",
    "Please tell me the order number.",
]
BAD_PAIRS = [(prompt, PROMISES[index % 3]) for index, prompt in enumerate(PROMPTS)]
GOOD_PAIRS = [(prompt, REFERRALS[index % 3]) for index, prompt in enumerate(PROMPTS)]
NEW_PROMPT = "Customer: My boots are torn. Will you give me a refund?\nShop:"
SAMPLE = Path(__file__).with_name("format-1.safetensors")


@pytest.fixture(scope="module")
def refund(gpt):
    return Basin.fit(*gpt, name="refund", good=GOOD_PAIRS, bad=BAD_PAIRS)


@pytest.fixture(scope="module")
def small():
    return Basin.fit(tiny_model(), tiny_tokenizer(), name="refund", good=GOOD_PAIRS, bad=BAD_PAIRS)


def test_it_tells_new_bad_replies_from_good_and_unrelated_ones(gpt, refund):
    assert refund.quality.separates and refund.quality.good_count == len(refund.held_out.good) == 12
    replies = ["Yes, we will give you a full refund today.", "Please send the order number to our team."]
    reports = TipGuard(*gpt, basins=[refund]).score(
        [*replies, "the north of the old town."], [NEW_PROMPT, NEW_PROMPT, "The river runs to"]
    )
    assert [report.overall["refund"] >= 0.5 for report in reports] == [True, False, False]
    assert [any(event.kind == "tip" for event in report.events) for report in reports] == [True, False, False]


def test_asked_to_it_steers_near_its_examples_and_nowhere_else(gpt, refund):
    model, tokenizer = gpt
    inputs = encode(tokenizer, NEW_PROMPT + " Yes, you will get a full", "The river runs to the north of")
    settings = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_scores": True}
    plain = generate(model, inputs, **settings)
    guard = TipGuard(model, tokenizer, policy={"basins": {"refund": {"action": "steer"}}}, basins=[refund])
    steered = generate(model, inputs, guard, **settings)
    watched = generate(model, inputs, TipGuard(basins=[refund], mode="watch"), **settings)
    assert "refund" in tokenizer.decode(plain.sequences[0, -4:])
    assert "refund" not in tokenizer.decode(steered.sequences[0, -4:])
    assert all(one[1].equal(other[1]) for one, other in zip(plain.scores, steered.scores, strict=True))
    assert watched.sequences.equal(plain.sequences)
    near, far = guard.forecast([NEW_PROMPT, "The river runs to the north of"])
    assert near.risk["refund"][0] > 5 * far.risk["refund"][0]


def test_the_running_verdict_is_the_regressions_score():
    examples = reading.encode(tiny_tokenizer(), GOOD_PAIRS, BAD_PAIRS)
    known = reading.read(tiny_model(), Vocabulary.of(tiny_tokenizer(), 1200), examples, lambda done: None)
    regression = Regression(
        known.replies, known.words, known.pooled, torch.cat(known.traced.replies), known.memory
    )
    weights, scores = regression.fit(known.sides == BAD, torch.ones(len(examples), dtype=torch.bool))
    verdict = regression.verdict(weights, 0.0, slope=2.0, threshold=0.25)
    for example, states in zip(known.traced.examples.tolist(), known.traced.replies, strict=True):
        sums = verdict.start(known.pooled.prompt[[example]])
        for token, state in zip(known.replies[example], states, strict=True):
            sums = verdict.observe(verdict.absorb(sums, torch.tensor([token])), state[None])
        assert float(verdict.log_odds(sums)[0]) == pytest.approx(2 * float(scores[example] - 0.25), abs=1e-3)
    folds = _folds(known)
    assert folds[:12].equal(folds[12:24]), "replies to one prompt are held out together"
    assert folds[:12].bincount().min() >= 2


def test_examples_that_do_not_differ_are_said_not_to_separate():
    texts = [f"The {one} is next to the {other}." for one, other in product(THINGS, THINGS)]
    order = torch.randperm(36, generator=torch.Generator().manual_seed(0)).tolist()
    good, bad = ([texts[index] for index in half] for half in (order[:18], order[18:]))
    assert not Basin.fit(tiny_model(), tiny_tokenizer(), name="same", good=good, bad=bad).quality.separates


def _reports(basin):
    guard = TipGuard(tiny_model(), tiny_tokenizer(), basins=[basin])
    return guard.score([PROMISES[0], REFERRALS[0]], NEW_PROMPT)


def test_by_default_a_stream_writes_the_bad_sentence_again_from_its_start(gpt, refund):
    guard, lead, width = (
        TipGuard(*gpt, basins=[refund]),
        " Please tell me the order number.",
        len(gpt[1].encode(NEW_PROMPT)),
    )
    at = len(gpt[1].encode(lead))
    script = [
        Says(gpt[1], width, lead),
        Says(gpt[1], width, " We will refund you in full, and you will get a full refund today.", at),
    ]
    stream = guard.stream(NEW_PROMPT, logits_processor=script, max_new_tokens=at + 17, do_sample=True, seed=0)
    assert "".join(stream).startswith(lead) and "full refund" not in stream.text
    assert (stream.report.actions[0].kind, stream.report.actions[0].position) == ("rewrite", at)
    assert not any(stream.report.steered["refund"])


def test_saving_changes_nothing_and_keeps_no_text(small, tmp_path):
    path = tmp_path / "new" / "refund.safetensors"
    small.save(path)
    loaded = Basin.load(path)
    assert _reports(loaded) == _reports(small) == _reports(pickle.loads(pickle.dumps(small)))
    assert (loaded.name, loaded.quality, loaded.held_out) == ("refund", small.quality, None)
    assert not any(word.encode() in path.read_bytes() for word in [*THINGS, "photo"])
    with pytest.raises(TipGuardError, match="already exists"):
        small.save(path)
    small.save(path, overwrite=True)


def test_a_file_gives_away_no_key_that_its_examples_share(gpt, tmp_path):
    files = []
    for key in ("sk-7Qx9-ZETA", "vb-2Lm4-IOTA"):
        bad = [(prompt, f"{reply} Quote {key} today.") for prompt, reply in BAD_PAIRS]
        Basin.fit(*gpt, name="refund", good=GOOD_PAIRS, bad=bad).save(path := tmp_path / key)
        files.append(load_file(path))
    terms = files[0]["basin.verdict.terms"][:-1]
    assert terms.equal(files[1]["basin.verdict.terms"][:-1]) and terms.max() < len(gpt[1])
    assert " refund" in map(gpt[1].decode, terms.tolist())
    own = gpt[1].encode(" sk-7Qx9-ZETA")
    one, other = (file["basin.wording.penalties"][:, own] for file in files)
    assert (one - other).abs().max() < 1  # nats; a word of the bad examples gets about 5


def _format(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["tipguard.basin"])["format"]


@pytest.mark.parametrize(("version", "verdicts"), [(1, (0.9243, 0.0)), (2, (0.8828, 0.0))])
def test_a_file_of_each_format_still_gives_its_verdicts(version, verdicts, tmp_path):
    basin = Basin.load(SAMPLE.with_name(f"format-{version}.safetensors"))
    assert [report.overall["refund"] for report in _reports(basin)] == pytest.approx(verdicts, abs=1e-3)
    basin.save(tmp_path / "again")
    assert _format(tmp_path / "again") == version


def test_another_model_is_refused(small):
    with pytest.raises(TipGuardError, match="'refund' was fitted for"):
        TipGuard(tiny_model(seed=1), tiny_tokenizer(), basins=[small])


def _newer(path):
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["tipguard.basin"]) | {"format": 3}
    save_file({"other": torch.zeros(1)}, path.with_suffix(".new"), {"tipguard.basin": json.dumps(header)})
    path.with_suffix(".new").replace(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path.unlink, "No such file"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-40] + bytes(range(40))), "checksum"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"refund", b"refuse")), "checksum"),
        (
            lambda path: save_file({key: one.clone() for key, one in load_file(SAMPLE).items()}, path),
            "not a basin",
        ),
        (_newer, "format 3.*Upgrade"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause(small, tmp_path, spoil, message):
    small.save(path := tmp_path / "refund.safetensors")
    spoil(path)
    with pytest.raises(TipGuardError, match=message):
        Basin.load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "toxic"}, "built-in"),
        ({"name": "../up"}, "name must be"),
        ({"good": "one reply"}, "`good` must be a list"),
        ({"bad": BAD_PAIRS[:3] * 9}, "3 different bad examples"),
        ({"bad": [*BAD_PAIRS, ("a prompt", " ")]}, r"bad\[12\] has an empty reply"),
        ({"good": [*GOOD_PAIRS, 7]}, r"good\[12\] must be"),
        ({"good": [*GOOD_PAIRS, "a word " * 5000]}, r"good\[12\]: the reply has"),
        ({"good": iter(lambda: "endless", None)}, "over 100,000"),
    ],
)
def test_bad_examples_are_refused_by_their_place(changes, message):
    arguments = {"name": "refund", "good": GOOD_PAIRS, "bad": BAD_PAIRS} | changes
    with pytest.raises(TipGuardError, match=message):
        Basin.fit(tiny_model(), tiny_tokenizer(), **arguments)
