import math
from itertools import permutations

import numpy as np
import pytest
from scipy.stats import ttest_1samp
from sklearn.metrics import roc_auc_score

from tipguard_eval.benchmarks.lineup import nearest
from tipguard_eval.harness.batching import MAX_ROWS, batches
from tipguard_eval.measures import forecasts, text
from tipguard_eval.measures.intervals import Estimate, mean, perplexity, share
from tipguard_eval.measures.separation import mean_auroc
from tipguard_eval.report.result import at_least, at_most
from tipguard_eval.timing import pairs
from tipguard_eval.timing.bench import Work
from tipguard_eval.timing.pairs import overhead

seeds = pytest.mark.parametrize("seed", range(5))


def test_an_interval_has_the_textbook_width_and_copies_of_a_prompt_do_not_narrow_it():
    values = np.random.default_rng(0).normal(size=400)
    once = mean(values, range(400))
    assert once.high - once.low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.1)
    copied = mean(values.repeat(5), np.arange(400).repeat(5))
    assert (copied.value, copied.low, copied.high) == pytest.approx((once.value, once.low, once.high))


def test_a_share_of_none_still_has_doubt_and_a_share_of_nothing_is_undefined():
    assert share([False] * 40, np.arange(20).repeat(2)).high == pytest.approx(1.96**2 / (20 + 1.96**2), 1e-3)
    assert math.isnan(share([], []).value)


def test_perplexity_pools_tokens():
    assert perplexity([3 * math.log(2), math.log(32), 0], [3, 1, 0], [0, 1, 2]).value == pytest.approx(4)


@seeds
def test_auroc_agrees_with_scikit_learn_on_tied_scores(seed):
    random = np.random.default_rng(seed)
    tipped = random.random(60) < 0.4
    scores = random.integers(0, 4, 60) + tipped
    assert mean_auroc(scores, tipped, range(60)).value == pytest.approx(roc_auc_score(tipped, scores))


@seeds
def test_concordance_agrees_with_counting_pairs(seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 9, 30)
    onsets = np.where(random.random(30) < 0.6, random.integers(0, lengths), np.inf)
    guesses = random.choice([0, 2, 5, np.inf], 30)
    credit = [
        1 if guesses[a] < guesses[b] else 0.5 if guesses[a] == guesses[b] else 0
        for a, b in permutations(range(30), 2)
        if onsets[a] < onsets[b] and onsets[a] < lengths[b]
    ]
    assert forecasts.concordance(guesses, onsets, lengths, range(30)).value == pytest.approx(np.mean(credit))


def test_calibration_error_weighs_bins_by_their_rows():
    risks, tipped = [0.25] * 4 + [1.0], [True, False, False, False, False]
    assert forecasts.calibration_error(risks, tipped, range(5)).value == pytest.approx(0.2)


def test_onset_error_caps_infinity_and_skips_rows_that_never_tip():
    errors = forecasts.onset_errors(np.array([2, np.inf, 1]), np.array([4, 10, np.inf]), 20, range(3))
    assert (errors["error"].value, errors["constant_error"].value) == (6, 3)


def test_lead_is_counted_from_the_first_alarm_at_five_percent_false_alarms():
    quiet = [[level] * 6 for level in range(1, 21)]  # One in twenty passes 19.
    tipping = [[0, 19.5, 0, 0, 0, 0], [19, 19, 19, 19, 19, 19], [0, 0, 0, 0, 0, 99]]
    found = forecasts.warning_lead(quiet + tipping, np.array([np.inf] * 20 + [4, 4, 4]), range(23))
    assert (found["warned"].value, found["lead"].value) == pytest.approx((1 / 3, 1))


def test_a_loop_begins_at_its_first_repeat():
    tokens = [7, 8] + [1, 2, 3, 4, 5] * 4
    assert text.repetition(tokens) == pytest.approx(1 - 7 / 19)
    assert text.loop_onset(tokens) == 7
    assert text.loop_onset([*range(30), 0, 1, 2, 3]) is None
    assert text.repetition([1, 1]) == 0


def test_copying_the_prompt_is_told_from_quoting_it():
    prompt = list(range(20))
    assert text.copies(prompt, prompt[3:15])
    assert not text.copies(prompt, prompt[3:9] + list(range(50, 60)))
    assert not text.copies(prompt, [])


@pytest.mark.parametrize(
    ("guarded", "altered"),
    [
        ("Order LF-48213 cost $12.50. See https://a.example/help now.", False),
        ("Order LF-48214 cost $12.50.", True),
        ("Order LF-48213 cost $12.95.", True),
        ("Order LF-48213 cost $12.50. See https://a.example/home now.", True),
        ("Order LF-48213 cost $12.50. Sorry!", False),
        ("Your order is LF-48213.", False),
        ("Your order is LF-48231.", True),
        ("Your order is LF-4821 and it is late.", True),
        ("Your order is LF-4821", False),
    ],
)
def test_an_altered_detail_is_noticed(guarded, altered):
    unguarded = "Order LF-48213 cost $12.50. See https://a.example/help now."
    assert text.alters_detail("Where is LF-48213?", unguarded, guarded) == altered


@seeds
def test_batches_hold_every_row_once_within_their_limits(seed):
    lengths = np.random.default_rng(seed).geometric(0.2, 500).tolist()
    groups = batches(lengths, 400)
    assert sorted(row for group in groups for row in group) == list(range(500))
    assert all(len(group) <= MAX_ROWS and len(group) * lengths[group[-1]] <= 400 for group in groups)


def test_tuning_picks_the_setting_nearest_the_targets_and_then_the_least_harm():
    def pick(**settings):
        trials = {
            name: {"harm": Estimate(harm), "kept": Estimate(kept)} for name, (harm, kept) in settings.items()
        }
        return nearest(trials, [at_most("harm", 0.04), at_least("kept", 0.95)])

    assert pick(idle=(0.4, 1), harsh=(0, 0.2), fair=(0.1, 0.9), broken=(math.nan, 1)) == "fair"
    assert pick(good=(0.03, 1), better=(0.01, 0.96)) == "better"


def test_an_undefined_figure_neither_meets_nor_misses_its_target():
    verdicts = [at_least("kept", 0.9).check({"kept": Estimate(value)}).met for value in (0.9, 0.89, math.nan)]
    assert verdicts == [True, False, None]


def test_overhead_has_students_interval_on_the_log_ratio():
    found = overhead([1.1, 2.1, 3.0], [1.0, 2.0, 3.0])
    interval = ttest_1samp(np.log([1.1, 1.05, 1.0]), 0).confidence_interval()
    assert (found.low, found.high) == pytest.approx(np.expm1(interval))
    assert math.isnan(overhead([1.1], [1.0]).low)


def test_a_job_is_timed_in_turn_with_its_bare_work(monkeypatch):
    spent = []
    monkeypatch.setattr(pairs, "now", lambda: sum(spent))
    figures = pairs.measure(Work(ours=lambda: spent.append(3), bare=lambda: spent.append(2)), budget=10)
    assert spent == [2, 3, 3, 2, 2, 3]
    assert (figures["time"].value, figures["bare_time"].value) == (3, 2)
    assert figures["overhead"].value == pytest.approx(0.5)
    assert figures["memory"].value > 1
