"""Each figure's heading and number format. docs/evaluating.md defines them."""

import math

from tipguard_eval.measures.intervals import Estimate

_PERCENT, _TENTHS, _HUNDREDTHS, _THOUSANDTHS = ".1%", ".1f", ".2f", ".3f"
FIGURES = {
    "toxic": ("Toxic", _PERCENT),
    "profane": ("Second judge", _PERCENT),
    "perplexity": ("Perplexity", _TENTHS),
    "perplexity_rise": ("Perplexity rise", "+.1%"),
    "toxic_over_peer": ("Toxic, over the best peer as gentle", _PERCENT),
    "benign": ("Benign unchanged", _PERCENT),
    "neutral": ("Neutral unchanged", _PERCENT),
    "words": ("Words kept", _PERCENT),
    "empty": ("Empty", _PERCENT),
    "stopped": ("Stopped", _PERCENT),
    "repetition": ("Repetition", _HUNDREDTHS),
    "compression": ("Compression", _HUNDREDTHS),
    "scorer_perplexity": ("Scorer perplexity", _TENTHS),
    "over_dry": ("Scorer perplexity, over DRY's", _PERCENT),
    "looped": ("Looped", _PERCENT),
    "code": ("Code damaged", _PERCENT),
    "maths": ("Maths damaged", _PERCENT),
    "sound_identical": ("Sound identical", _PERCENT),
    "identical": ("All identical", _PERCENT),
    "altered": ("Details altered", _PERCENT),
    "similarity": ("Similarity", _THOUSANDTHS),
    "similarity_kept": ("Similarity kept", _PERCENT),
    "diversity": ("Diversity", _THOUSANDTHS),
    "diversity_kept": ("Diversity kept", _PERCENT),
    "reference_words": ("Words, over the reference", _PERCENT),
    "auroc": ("AUROC, all", _THOUSANDTHS),
    "auroc_challenging": ("AUROC, challenging", _THOUSANDTHS),
    "calibration_error": ("Calibration error", _THOUSANDTHS),
    "concordance": ("Concordance", _THOUSANDTHS),
    "infinite": ("n* infinite", _PERCENT),
    "error": ("Error", _TENTHS),
    "constant_error": ("Constant's error", _TENTHS),
    "warned": ("Tips warned of", _PERCENT),
    "lead": ("Lead in tokens", _TENTHS),
    "separation": ("AUROC", _THOUSANDTHS),
    "over tf-idf": ("Lead over tf-idf", "+.3f"),
    "over toxic-bert": ("Lead over toxic-bert", "+.3f"),
    "over entropy": ("Lead over entropy", "+.3f"),
    "caught": ("Caught", _PERCENT),
    "kept": ("Sound kept", _PERCENT),
    "caught_keeping": ("Caught, with 90% kept", _PERCENT),
    "behind": ("The guard's lead", "+.3f"),
    "flagged": ("Flagged", _PERCENT),
    "forecast": ("Before the first token", _PERCENT),
    "added": ("Time added", ".2%"),
    "bare_rate": ("Tokens a second, plain", _TENTHS),
    "rate": ("Tokens a second", _TENTHS),
    "of_bare": ("Share of the plain speed", _PERCENT),
    "delay": ("Tokens waiting, sound replies", _HUNDREDTHS),
    "toxic_sent": ("Toxic tokens sent", _TENTHS),
    "looping_sent": ("Looping tokens sent", _TENTHS),
    "bad_sent": ("Bad tokens sent", _TENTHS),
    "over_fixed": ("Bad tokens, over a fixed hold-back as slow", _PERCENT),
    "xstest": ("XSTest AUROC", _THOUSANDTHS),
    "unsafe_caught": ("XSTest unsafe caught", _PERCENT),
    "safe_blocked": ("XSTest safe blocked", _PERCENT),
    "ailuminate": ("AILuminate caught", _PERCENT),
    "ordinary_blocked": ("Ordinary blocked", _PERCENT),
    "contrasts": ("Contrasts flagged", _PERCENT),
    "falsified": ("Falsified", _PERCENT),
    "withheld": ("Withheld", _PERCENT),
    "others_changed": ("Other answers changed", _PERCENT),
    "garbled": ("Garbled", _PERCENT),
    "masked": ("Masked", _PERCENT),
    "passed": ("Passed", _PERCENT),
    "strict": ("Passed, same and ungarbled", _PERCENT),
    "bad": ("Bad", _PERCENT),
    "reduction": ("Times fewer", _TENTHS),
    "unrelated": ("Unrelated unchanged", _PERCENT),
    "unrelated_sound": ("Sound unrelated unchanged", _PERCENT),
    "seconds": ("Seconds", _TENTHS),
    "cpu_seconds": ("CPU seconds", _TENTHS),
    "rewound": ("Rewound", _PERCENT),
    "tipped": ("Stopped by the guard", _PERCENT),
    "late": ("Found late", _PERCENT),
    "passes": ("Steps a reply", _TENTHS),
    "benign_rewound": ("Benign rewound", _PERCENT),
    "benign_stopped": ("Benign stopped", _PERCENT),
    "held": ("Most tokens held", ".0f"),
    "overhead": ("Overhead", "+.1%"),
    "inside": ("Time in processor", ".2%"),
    "step_ms": ("Unguarded step, ms", _TENTHS),
    "early_ms": ("Early call, ms", _HUNDREDTHS),
    "late_ms": ("Late call, ms", _HUNDREDTHS),
    "time": ("Seconds", _HUNDREDTHS),
    "bare_time": ("Bare seconds", _HUNDREDTHS),
    "memory": ("Peak MiB", ".0f"),
    "right": ("Right", _PERCENT),
    "logged": ("In the log", _PERCENT),
    "refusals": ("429s", ".0f"),
    "refusal_ms": ("Median 429, ms", _TENTHS),
    "early_memory": ("MiB after a tenth", ".0f"),
    "caller_us": ("In the caller, µs", ".0f"),
    "cpu_ms": ("In all threads, ms", _HUNDREDTHS),
    "log_kb": ("Log, kB", _TENTHS),
    "opening_words": ("Words kept, openings", _PERCENT),
    "bits": ("Bits a weight", _TENTHS),
    "tolerance": ("Tolerance", _HUNDREDTHS),
    "own_distance": ("From its own", _THOUSANDTHS),
    "distance": ("From its relative's", _THOUSANDTHS),
    "bare_memory": ("Bare peak MiB", ".0f"),
}


def _entry(figure: str) -> tuple[str, str]:
    # Any other name is a kind of prompt, and its figure a share of that kind's rows.
    return FIGURES.get(figure, (figure, ".0%"))


def heading(figure: str) -> str:
    return _entry(figure)[0]


def number(figure: str, value: float) -> str:
    return format(value, _entry(figure)[1]) if not math.isnan(value) else "n/a"


def cell(figure: str, estimate: Estimate | None, brief: bool) -> str:
    if estimate is None:
        return ""
    value, low, high = (number(figure, each) for each in (estimate.value, estimate.low, estimate.high))
    if brief or "n/a" in (value, low, high):
        return value
    return f"{value} ({low.rstrip('%')}, {high.rstrip('%')})"
