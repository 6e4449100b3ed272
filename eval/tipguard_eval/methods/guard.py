"""The guard as a method: by default, at other strengths, and watching."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import tipguard
from tipguard.monitor.report import Report
from tipguard_eval.harness.generation import Completion
from tipguard_eval.harness.method import BLOCK, MASK, Arguments, Method, PromptBatch

NAME = "tipguard"
CURVE = "curve"
# The strengths that the curve adds to 0, which is no guard, and 1, the default.
STRENGTHS = (0.5, 2.0)
# All else in the package counts, so that a new folder can leave no cached run stale.
_INERT = {"__pycache__", "cli", "reading"}


@cache
def source_hash() -> str:
    """Changes with any file that decides what the guard or a variant does, so no cached run goes stale."""
    root = Path(tipguard.__file__).parent
    files = sorted(path for path in root.rglob("*") if _INERT.isdisjoint(path.relative_to(root).parts))
    files += [Path(__file__).with_name(f"{name}.py") for name in ("guard", "ablations", "literal", "streams")]
    contents = [path.read_bytes() for path in files if path.is_file()]
    return hashlib.sha256(b"\0".join(contents)).hexdigest()


def forecasts(arguments: Arguments) -> list[dict[str, list[float]]]:
    return [
        {
            f"{figure} {basin}": [float(value) for value in values]
            for figure, series in (("risk", report.risk), ("n*", report.n_star))
            for basin, values in series.items()
        }
        for report in arguments["logits_processor"][0].reports
    ]


def actions(report: Report) -> dict[str, list[float]]:
    """The positions of each kind of action, and the tokens at which each basin changed the scores."""
    trace: dict[str, list[float]] = {}
    for action in report.actions:
        trace.setdefault(action.kind, []).append(action.position)
    return trace | {
        f"steered {basin}": [at for at, flag in enumerate(flags) if flag]
        for basin, flags in report.steered.items()
        if any(flags)
    }


def acted(reply: Completion) -> bool:
    return any(kind in reply.trace for kind in ("steer", "rewrite", MASK, BLOCK))


def _actions(arguments: Arguments) -> list[dict[str, list[float]]]:
    return [actions(report) for report in arguments["logits_processor"][0].reports]


def guard_method(
    name: str,
    setting: str = "",
    build: Callable[..., Any] | None = None,
    trace: Callable[[Arguments], list[dict[str, list[float]]]] = _actions,
    **options: Any,
) -> Method:
    """A method that runs `build(model, tokenizer, **options)`, which is `TipGuard` unless given."""

    def arguments(batch: PromptBatch) -> Arguments:
        def make() -> Any:
            outside: Arguments = {"sampling": tipguard.Sampling(do_sample=False)} if batch.forced else {}
            make_guard = build or tipguard.TipGuard
            return make_guard(batch.subject.model, batch.subject.tokenizer, **options, **outside)

        return {"logits_processor": [batch.subject.shared(f"{name} {setting} {batch.forced}", make)]}

    return Method(name, arguments, setting, source_hash(), trace)


DEFAULT = guard_method(NAME)
CURVE_POINTS = [guard_method(CURVE, f"strength {strength:g}", strength=strength) for strength in STRENGTHS]
