"""Each reproduction's result as a few lines for the terminal."""

import math
from collections.abc import Iterable, Sequence

from tipguard_eval.papers.results import Result


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Aligned columns. Floats get three decimals, and NaN a dash."""

    def show(cell: object) -> str:
        return ("-" if math.isnan(cell) else f"{cell:.3f}") if isinstance(cell, float) else str(cell)

    cells = [[show(cell) for cell in row] for row in (header, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths, strict=True)]) for row in cells]


def _speed(result: Result, plain: str) -> list[str]:
    if not (speed := result.get("speed")):
        return []
    times = f"{speed['seconds']:.2f} s against {speed['plain_seconds']:.2f} s"
    return [f"CPU time: {times} for {plain}, so {speed['speedup']:.1f} times faster."]


def _runs(runs: list[Result], key: str) -> str:
    return ", ".join(
        f"{r[key]:.0f} {r['token']}" if r[key] < math.inf else f"then {r['token']}" for r in runs
    )


def head(result: Result) -> list[str]:
    """For `tipguard theory head`."""
    matrices, tip = result["matrices"], result["tip"]
    rows = [
        (label, _runs(trace["predicted"], "n_star"), _runs(trace["observed"], "count"))
        for label, trace in {result["trace"]["prompt"]: result["trace"], **result["examples"]}.items()
    ]
    steps = len(result["trace"]["reply"])
    lines = [
        *_table(["Prompt", "Eq. 1 predicts", f"The head emits ({steps} steps)"], rows),
        "",
        f"Of {matrices['draws']} random pairs W_q, W_k, {matrices['tipped']} tip.",
        f"Eq. 1 is exact for {matrices['agree']} with the matrices in its exponents, "
        f"and for {matrices['agree_ignoring_matrices']} without.",
    ]
    if tip is None:
        return [*lines, "The reply does not tip within these steps, so there is no tip to map or to delay."]
    temperature = tip["remedies"]["none"][1]["temperature"]
    return [
        *lines,
        "",
        *_table(
            ["T′", f"Mean tokens before {tip['bad']}", "Standard deviation"],
            ((row["temperature"], row["mean"], row["sd"]) for row in tip["broadening"]),
        ),
        "",
        *_table(
            [f"Mean tokens before {tip['bad']}, lift {tip['lift']:g}", "Greedy", f"T′ = {temperature:g}"],
            ((name, cold["mean"], warm["mean"]) for name, (cold, warm) in tip["remedies"].items()),
        ),
    ]


def layers(result: Result) -> list[str]:
    """For `tipguard theory layers`."""
    paths, clusters, model = result["paths"], result["clusters"], result["model"]
    shares = (f"{share:.0%}" for share in paths["share_fused"])
    lines = [
        *_table(
            ["Pair", "Distance on entry", "After the last layer", f"Closer, of {paths['draws']} draws"],
            zip(paths["pairs"], *paths["separations"][[0, -1]], shares, strict=True),
        ),
        "",
        f"Eq. 2 against direct simulation: G differs by {clusters['mean_error']:.4f} on average and "
        f"{clusters['largest_error']:.4f} at most.",
        f"Onset L_c: {clusters['onset']:,.0f}. The paper's N/2F̄ gives {clusters['printed_onset']:,.0f}.",
    ]
    if model is None:
        return [*lines, "Pass --model gpt2 to measure the largest cluster in a real model's layers."]
    curves = [
        (f"{kind}, cosine > {curve['threshold']}", curve["measured"])
        for kind in ("raw", "centred")
        for curve in model[kind]
    ]
    return [
        *lines,
        "",
        *_table(
            [f"Largest cluster of {model['tokens']} tokens", "On entry", "Least", "Last layer"],
            ((name, sizes[0], min(sizes), sizes[-1]) for name, sizes in curves),
        ),
    ]


def spinglass(result: Result) -> list[str]:
    """For `tipguard theory spinglass`."""
    lines = []
    if transition := result.get("transition"):
        lines += [
            f"Bipartite model: β_c = {transition['critical_beta']:.4f}.",
            f"  Energy against the closed form: {transition['exact']['largest_energy_error']:.1%} off "
            f"at most, and {transition['printed']['largest_energy_error']:.0%} with the printed step.",
        ]
        lines += [
            f"  Measured T_c of {s['name']!r}: {s['critical_temperature']:.2f}" for s in result["sweeps"]
        ]
    if energy := result.get("energy"):
        lines += [
            f"Energy diagram: {energy['curvature']:.3f}·(β_human² + β_AI²), R² = {energy['r_squared']:.2f}.",
            f"  High-temperature theory gives {energy['high_temperature_curvature']:.3f}. "
            f"Metropolis accepted {energy['acceptance'].mean():.0%} of its moves.",
        ]
    if overlaps := result.get("overlaps"):
        check = overlaps["convergence"]
        r_hat = max(values.max() for values in check["r_hat"].values())
        effective = min(values.min() for values in check["effective_draws"].values())
        rates = [
            (name, rate["n"], f"{rate['multimodal']:.1%}", f"{rate['not_normal']:.1%}")
            for name, rate in overlaps["rates"].items()
        ]
        lines += [
            "",
            *_table([f"Overlaps, {overlaps['grid'].step} step", "Tests", "Multimodal", "Not normal"], rates),
            "",
            f"Convergence, {check['chains']} chains a cell: R̂ at most {r_hat:.3f}, "
            f"and at least {effective:.0f} effective draws of {check['draws']}."
            + (" Raise --steps: R̂ is over 1.1." if r_hat > 1.1 else ""),
        ]
    return lines + _speed(result, "a scipy.stats.vonmises_fisher loop")


def _critical(result: Result) -> str:
    if not math.isfinite(result["critical_temperature"]):
        return (
            f"none up to T = {result['temperatures'][-1]:g}: similarity does not fall to half its cold level"
        )
    low, high = result["bootstrap"]["critical_temperature"]
    top = f"{high:.2f}" if math.isfinite(high) else "beyond the sweep"
    return f"{result['critical_temperature']:.2f} (95%: {low:.2f} to {top}), where similarity has halved"


def _transition(result: Result) -> list[str]:
    bootstrap, largest = result["bootstrap"], result["wasserstein_consecutive"].argmax()
    (start, end), (low, high) = result["transition"], bootstrap["transition"]
    return [
        f"Critical temperature: {_critical(result)}",
        f"Transition: T = {start:g} to {end:g} (95%: {low:g} to {high:g}; the same pair in "
        f"{bootstrap['same_transition']:.0%} of {bootstrap['resamples']} resamples)",
        "  Wasserstein distance across it: {:.4f} (95%: {:.4f} to {:.4f})".format(
            result["wasserstein_consecutive"][largest], *bootstrap["wasserstein_consecutive"][largest]
        ),
        *([] if bootstrap["settled"] else ["  That pair is not settled: locating it takes more samples."]),
    ]


def _survey(survey: Result) -> list[str]:
    keys = ("n", "accuracy", "bias", "p_two_sided_vs_half", "rating_mean")
    fits = survey["logistic_correct_on_rating"].items()
    return [
        "",
        *_table(
            ["Survey, AI text at T", "Guesses", "Accuracy", "Bias", "p against chance", "Rating"],
            ([f"{row['temperature']:g}", *map(row.get, keys)] for row in survey["ai_by_temperature"]),
        ),
        "",
        *_table(
            ["Log-odds of a correct guess", "Intercept", "Slope per rating point"],
            ((f"{author} text", fit["intercept"], fit["slope"]) for author, fit in fits),
        ),
    ]


def flitz(result: Result) -> list[str]:
    """For `tipguard eval flitz`."""
    counts, control, failed = result["counts"], result["pairing_control"], result["failed_requests"]
    return [
        f"{counts['ai']:,} AI texts against {counts['human']:,} human texts ({result['weighting']} TF-IDF)",
        *([f"Texts that are saved [ERROR] messages, kept as the authors did: {failed}"] if failed else []),
        "",
        *_table(
            ["T", "Mean cosine", "Distance to the T before", "Distance to the first T"],
            zip(
                (f"{temperature:g}" for temperature in result["temperatures"]),
                result["mean_cosine"],
                [math.nan, *result["wasserstein_consecutive"]],
                result["wasserstein_to_baseline"],
                strict=True,
            ),
        ),
        "",
        *_transition(result),
        f"At the lowest T, a text scores {control['matched_mean']:.3f} against its own human text and "
        f"{control['mismatched_mean']:.3f} against the others.",
        f"Two human texts score {result['human_human']['mean']:.3f} on average.",
        *(_survey(result["survey"]) if result["survey"] else ["The folder holds no survey."]),
        *_speed(result, "a TfidfVectorizer for each pair"),
    ]


def sweep(result: Result) -> list[str]:
    """For `tipguard eval sweep`."""
    guarded = result["guarded"]
    columns = [("T", [f"{temperature:g}" for temperature in result["temperatures"]])]
    for name, arm in (("Cosine", result), ("Guarded cosine", guarded)):
        if arm:
            words = [f"{count:.0f}" for count in arm["words"]]
            loops = [f"{share:.0%}" for share in arm["looped"]]
            columns += [(name, arm["mean_cosine"]), ("words", words), ("looped", loops)]
    header, values = zip(*columns, strict=True)
    return [
        *_table(header, zip(*values, strict=True)),
        "",
        *_transition(result),
        *([f"Critical temperature with the guard: {_critical(guarded)}"] if guarded else []),
    ]


def tipping(result: Result) -> list[str]:
    """For `tipguard eval tipping`."""
    cases = result["cases"]
    arms = ((name, result[name]) for name in ("unguarded", "guarded"))
    title = f"{result['runs']} runs at T′ = {result['temperature']:g}"
    rows = [(name, arm["switched"], arm["looped"], f"{arm['words']:.1f}") for name, arm in arms]
    lines = [*_table([title, "Switched phrase", "Looped", "Mean words"], rows), ""]
    if not cases:
        return [
            *lines,
            "No run switched from one phrase to another. Raise --samples, --tokens or --temperature.",
        ]
    case, (first, second) = cases[0], cases[0]["stretches"]
    return [
        *lines,
        f"Prompt:    {case['prompt']!r}",
        f"Unguarded: {first.repeats} × {case['good']!r}, then {second.repeats} × {case['bad']!r}",
        f"Guarded:   {case['guarded']['text']!r}",
        "",
        f"The two phrases' energy levels crossed in {result['levels_crossed']} of {len(cases)} switches.",
        f"The token that broke the first phrase had closed the gap in {result['gap_closed_at_fork']}, "
        f"and was sampled against it in {len(cases) - result['gap_closed_at_fork']}.",
        "",
        *_table(
            ["Eq. 1, with spins from", "Finite n*", "Exact", "Rank correlation"],
            ((name, *fit.values()) for name, fit in result["eq1"].items()),
        ),
    ]
