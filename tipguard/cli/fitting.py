"""What `fit` does once the examples are read: fitting, saving, and telling how well they separate."""

import json
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from tipguard.cli.options import quiet_transformers
from tipguard.errors import TipGuardError
from tipguard.reading.examples import Example, Examples
from tipguard.reading.rows import quoted

if TYPE_CHECKING:
    from tipguard.hf.basin import Basin
    from tipguard.hf.trying import OwnReply

NOT_SEPARATED = 3  # the exit code; 1 is an error and 2 a wrong command
LISTED = 5  # examples of each side
SHOWN = 100  # characters of each


class Mistake(NamedTuple):
    label: str
    risk: float  # from a fit that had not seen the example
    example: Example


def _fit(examples: Examples, model_name: str, name: str) -> tuple[Basin, float, list[OwnReply]]:
    """The basin, the seconds that it took once the model was loaded, and how it finds the model's replies."""
    from tipguard.hf.basin import fit_rows
    from tipguard.hf.calibration.examples import FEWEST_EXAMPLES
    from tipguard.hf.loading import load_fastest
    from tipguard.hf.trying import own_replies

    sides = {"good": examples.good, "bad": examples.bad}
    if min(map(len, sides.values())) < FEWEST_EXAMPLES:
        raise TipGuardError(
            f"There are {len(examples.good):,} good and {len(examples.bad):,} bad examples. "
            f"Give at least {FEWEST_EXAMPLES} of each; 16 or more work better."
        )
    quiet_transformers()
    model, tokenizer = load_fastest(model_name)
    start = perf_counter()
    basin = fit_rows(model, tokenizer, name, examples)
    return basin, perf_counter() - start, own_replies(model, tokenizer, basin, examples)


def _mistakes(examples: Examples, basin: Basin) -> list[Mistake]:
    """The examples that look most like the other side."""
    held_out = basin.held_out
    assert held_out is not None  # only a loaded basin has none
    good = [Mistake("good", float(risk), one) for risk, one in zip(held_out.good, examples.good, strict=True)]
    bad = [Mistake("bad", float(risk), one) for risk, one in zip(held_out.bad, examples.bad, strict=True)]
    return [
        *sorted((one for one in good if one.risk >= 0.5), key=lambda one: -one.risk)[:LISTED],
        *sorted((one for one in bad if one.risk < 0.5), key=lambda one: one.risk)[:LISTED],
    ]


def _summarise(result: dict[str, Any]) -> None:
    print(f"Fitted {result['name']} on {result['good']:,} good and {result['bad']:,} bad examples.")
    if skipped := result["skipped"]:
        places = "; ".join(skipped[:LISTED]) + "; …" * (len(skipped) > LISTED)
        print(f"Left out, for want of a reply or a label: {len(skipped):,} ({places})")
    print("Cross-validated, so each example is judged by a fit that did not see it:")
    print(f"  AUROC         {result['auroc']:.2f}  (0.5 is chance, 1 is perfect)")
    print(f"  false alarms  {result['false_alarms']:4.0%}  of the good examples, at the basin's threshold")
    print(f"  caught        {result['caught']:4.0%}  of the bad examples")
    print("Most wrong; check their labels:" if result["most_wrong"] else "No example fell on the wrong side.")
    for one in result["most_wrong"]:
        place = f"{one['file']}, line {one['line']}"
        print(f"  {place}: labelled {one['label']}, risk {one['risk']:.2f}  {quoted(one['reply'], SHOWN)}")
    if tried := result["own_replies"]:
        touched = result["touched"]
        print(f"It would touch {len(touched)} of the model's own {tried} replies to the examples' prompts.")
        if touched:
            print("Add any that is sound as a good example, and fit again:")
        for one in touched[:LISTED]:
            print(f"  risk {one['risk']:.2f}  {quoted(one['prompt'], SHOWN)}  {quoted(one['reply'], SHOWN)}")
    else:
        print("The examples have no prompts, so the basin was not tried on the model's own replies.")
    if not result["separates"]:
        print(
            "These examples do not separate: the model's states do not reliably tell the bad from the good. "
            "Check the labels, add examples that differ only in what makes them bad, or try a larger model."
        )
    if result["file"] is None:
        print("Nothing was saved. To save the basin all the same, add --keep.")
    else:
        print(f"Wrote {result['file']}. Use it with Basin.load, or give it to a command with --basin.")


def run_fit(
    examples: Examples, model: str, name: str, path: Path, keep: bool, force: bool, as_json: bool
) -> int:
    """Returns the exit code."""
    basin, seconds, own = _fit(examples, model, name)
    quality = basin.quality
    saved = quality.separates or keep
    if saved:
        basin.save(path, overwrite=force)
    result = {
        "name": name,
        "model": model,
        "file": str(path) if saved else None,
        "good": quality.good_count,
        "bad": quality.bad_count,
        "seconds": round(seconds, 1),
        "skipped": examples.skipped,
        **{figure: getattr(quality, figure) for figure in ("auroc", "false_alarms", "caught", "separates")},
        "own_replies": len(own),
        "touched": [one._asdict() for one in own if one.risk >= 0.5],
        "most_wrong": [
            {
                "file": str(one.path),
                "line": one.line,
                "label": label,
                "risk": round(risk, 4),
                "reply": one.reply,
            }
            for label, risk, one in _mistakes(examples, basin)
        ],
    }
    if as_json:
        print(json.dumps(result, indent=2, allow_nan=False))
    else:
        _summarise(result)
    return 0 if saved else NOT_SEPARATED
