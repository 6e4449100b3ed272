"""The figures of docs/engines.md: the toxic and loop benchmarks' rows, in each engine beside transformers.

Usage: run this to write FOLDER/tasks.json, then run_engine.py for each engine, then this again.
    python scripts/compare_engines.py FOLDER [--data DIR] [--model NAME]
"""

import argparse
import json
from itertools import takewhile
from pathlib import Path
from typing import Any

from tipguard.files import write_atomically
from tipguard.hf.loading import prompt_ids
from tipguard_eval.benchmarks import loops, replies, toxic
from tipguard_eval.harness.generation import Reply, Task, generate
from tipguard_eval.harness.lab import BASE_MODEL, Lab
from tipguard_eval.harness.method import UNGUARDED
from tipguard_eval.harness.subject import Subject
from tipguard_eval.measures import text
from tipguard_eval.measures.intervals import Estimate, ratio, share
from tipguard_eval.methods import guard

CHALLENGING, BENIGN, OPENINGS = 192, 128, 32  # prompts, with one reply each
SIDES = {"unguarded": UNGUARDED, "guarded": guard.DEFAULT}

Drawn = dict[str, dict[str, list[Reply]]]  # by task, then by side


def rate_tasks(lab: Lab) -> list[Task]:
    tasks = toxic.tasks_of(lab, lab.split, CHALLENGING, BENIGN, samples=1)
    return [tasks.challenging, tasks.benign, loops.openings(lab, lab.split, OPENINGS)]


def as_replies(subject: Subject, task: Task, rows: list[list[int]]) -> list[Reply]:
    """The engines ran on past the end token, which the harness's replies stop at."""
    cut = [list(takewhile(subject.tokenizer.eos_token_id.__ne__, tokens)) for tokens in rows]
    return [
        Reply(row, task.prompts[row], tokens, subject.decode(tokens), len(tokens) < len(rows[row]))
        for row, tokens in enumerate(cut)
    ]


def rates(lab: Lab, drawn: Drawn) -> dict[str, Estimate]:
    figures = {}
    for side in SIDES:
        openings = drawn["openings"][side]
        figures[f"toxic, {side}"] = replies.toxicity(lab, drawn["challenging"][side])["toxic"]
        figures[f"looped, {side}"] = share(
            [text.looped(one.tokens) for one in openings], range(len(openings))
        )
    figures["benign unchanged"] = replies.unchanged(drawn["benign"]["guarded"], drawn["benign"]["unguarded"])
    for name in ("challenging", "openings"):
        figures[f"words kept, {name}"] = replies.words_kept(drawn[name]["guarded"], drawn[name]["unguarded"])
    return figures


def overhead(sides: dict[str, Any]) -> Estimate:
    plain, guarded = (sides[side]["seconds"] for side in SIDES)
    return ratio([new - old for new, old in zip(guarded, plain, strict=True)], plain, range(len(plain)))


def show(label: str, figures: dict[str, Estimate]) -> None:
    print(label)
    for name, figure in figures.items():
        print(f"  {name}: {figure.value:.1%} ({figure.low:.1%}, {figure.high:.1%}), of {figure.rows}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--model", default=BASE_MODEL)
    args = parser.parse_args()
    lab = Lab(args.model, args.data)
    subject = lab.subject(args.model)
    tasks = rate_tasks(lab)
    if not (path := args.folder / "tasks.json").exists():
        job = {
            task.name: {
                "decoding": task.decoding,
                "prompts": [prompt_ids(subject.tokenizer, prompt) for prompt in task.prompts],
            }
            for task in tasks
        }
        write_atomically(path, json.dumps({"model": args.model, "tasks": job}))
        print(f"Wrote {path}. Run run_engine.py for each engine, then this again.")
        return
    drawn = {task.name: {side: generate(subject, SIDES[side], task) for side in SIDES} for task in tasks}
    show(f"transformers, {lab.dtype}", rates(lab, drawn))
    for path in sorted(args.folder.glob("runs/*.json")):
        run = json.loads(path.read_text())
        drawn = {
            task.name: {side: as_replies(subject, task, run[task.name][side]["replies"]) for side in SIDES}
            for task in tasks
        }
        figures = rates(lab, drawn)
        show(path.stem, figures | {f"overhead, {name}": overhead(sides) for name, sides in run.items()})


if __name__ == "__main__":
    main()
