"""The guard as a method: by default, at other strengths, and watching."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import tipguard
from tipguard_eval.harness.method import Arguments, Call, Method

NAME = "tipguard"
CURVE = "curve"
# The strengths that the curve adds to 0, which is no guard, and 1, the default.
STRENGTHS = (0.5, 2.0)
_SOURCES = ("basins/**/*", "control/**/*", "hf/**/*", "monitor/report.py", "theory/tipping.py")


@cache
def source_hash() -> str:
    """Changes with any file that decides what the guard or a variant does, so no cached run goes stale."""
    root = Path(tipguard.__file__).parent
    files = sorted(path for pattern in _SOURCES for path in root.glob(pattern))
    files += [Path(__file__).with_name(f"{name}.py") for name in ("guard", "ablations", "literal")]
    contents = [path.read_bytes() for path in files if path.is_file() and "__pycache__" not in path.parts]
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


def _steered(arguments: Arguments) -> list[dict[str, list[float]]]:
    return [
        {
            f"steered {basin}": [at for at, flag in enumerate(flags) if flag]
            for basin, flags in report.steered.items()
            if any(flags)
        }
        for report in arguments["logits_processor"][0].reports
    ]


def guard_method(
    name: str,
    setting: str = "",
    build: Callable[..., Any] | None = None,
    trace: Callable[[Arguments], list[dict[str, list[float]]]] = _steered,
    **options: Any,
) -> Method:
    """A method that runs `build(model, tokenizer, **options)`, which is `TipGuard` unless given."""

    def arguments(call: Call) -> Arguments:
        def make() -> Any:
            outside: Arguments = {"sampling": tipguard.Sampling(do_sample=False)} if call.forced else {}
            make_guard = build or tipguard.TipGuard
            return make_guard(call.subject.model, call.subject.tokenizer, **options, **outside)

        return {"logits_processor": [call.subject.shared(f"{name} {setting} {call.forced}", make)]}

    return Method(name, arguments, setting, source_hash(), trace)


DEFAULT = guard_method(NAME)
CURVE_POINTS = [guard_method(CURVE, f"strength {strength:g}", strength=strength) for strength in STRENGTHS]
