"""What `tune` does: finding the risks of some traffic, and telling what new thresholds would change."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tipguard.basins.phrases import Phrases, redact
from tipguard.cli.scanning import Scan
from tipguard.control.policy import Policy
from tipguard.control.policy.rewriting import with_thresholds
from tipguard.errors import TipGuardError
from tipguard.files import write_atomically
from tipguard.monitor.eventlog import is_log, read_log
from tipguard.monitor.marks import read_marks
from tipguard.monitor.reply import rounded
from tipguard.monitor.tuning import needed, tune
from tipguard.reading.columns import Layout
from tipguard.reading.rows import Problem, quoted

TOO_FEW = 3  # an exit code
LISTED, GLIMPSE = 10, 80  # replies in each list of the summary, and their characters


class Judged(NamedTuple):
    place: str
    risks: dict[str, float]
    glimpse: str


def _deciding(policy: Policy, overall: dict[str, float], risk: dict[str, list[float]]) -> dict[str, float]:
    """A basin with no fitted forecast can also act on its risk before the first token."""
    early = [
        name
        for name, one in policy.clauses.items()
        if isinstance(one.source, type) and not one.source.learns_from_rollouts
    ]
    return rounded({name: max([value, *risk[name][: name in early]]) for name, value in overall.items()})


@dataclass
class Traffic:
    path: Path
    layout: Layout
    model: str | None
    policy: Policy
    marked_bad: int = 0
    acted_on: int = 0

    def _logged(self) -> Iterator[Judged]:
        bad = {id_ for id_, mark in read_marks(self.path.resolve()).items() if mark["label"] == "bad"}
        for entry in read_log(self.path):
            if entry["id"] in bad:
                self.marked_bad += 1
                continue
            self.acted_on += bool(entry.get("actions") or entry["stopped_by"])
            risks = _deciding(self.policy, entry["overall"], entry["risk"])
            yield Judged(str(entry["id"]), risks, (entry.get("text") or "")[:GLIMPSE])

    def replies(self) -> Iterator[Judged]:
        if self.model is None:
            if not is_log(self.path):
                raise TipGuardError(f"{self.path} is no event log, so a model must read it. Give --model.")
            yield from self._logged()
            return
        scan = Scan(self.path, self.layout, self.model, self.policy, (), None)
        for _, result in scan.scanned(scan.judged(), scan.survey().characters):
            if isinstance(result, Problem):
                raise TipGuardError(*redact(self.policy.sources, [f"{self.path}, {result}"]))
            said, _, report = result
            glimpse = redact(self.policy.sources, [said.text])[0][:GLIMPSE]
            yield Judged(
                f"line {said.line}, turn {said.turn}",
                _deciding(self.policy, report.overall, report.risk),
                glimpse,
            )


def _tuned(replies: list[Judged], name: str, before: float, rate: float) -> dict[str, Any]:
    own = sorted((one for one in replies if name in one.risks), key=lambda one: -one.risks[name])
    if len(own) < needed(rate):
        return {"replies": len(own), "before": before, "threshold": None}
    tuned = tune([one.risks[name] for one in own], rate)
    low, high = sorted((before, tuned.threshold))
    changed = [
        {"place": one.place, "risk": one.risks[name], "text": one.glimpse}
        for one in own
        if low <= one.risks[name] < high
    ]
    return {"replies": len(own), "before": before, **tuned._asdict(), "changed": changed}


def _tell(name: str, own: dict[str, Any], rate: float) -> None:
    before, after, count = own["before"], own["threshold"], own["replies"]
    if after is None:
        print(f"{name}: left at {before:g}. {count:,} replies are too few: that rate needs {needed(rate):,}.")
        return
    print(f"{name}: {before:g} becomes {after:g}, which flags {own['flagged']:,} of {count:,}.", end=" ")
    print(f"On more of this traffic, expect {own['low']:.2%} to {own['high']:.2%}.")
    if changed := own["changed"]:
        print(f"  {'Newly' if after < before else 'No longer'} flagged: {len(changed):,}")
    for one in changed[:LISTED]:
        text = quoted(one["text"], GLIMPSE) if one["text"] else ""
        print(f"    {one['risk']:.2f}  {quoted(one['place'], GLIMPSE)[1:-1]}  {text}")


def _summarise(result: dict[str, Any], rate: float) -> None:
    for name, own in result["basins"].items():
        _tell(name, own, rate)
    print(f"Left out, as marked wrong: {result['marked_bad']:,}. Any other bad reply raises a threshold.")
    if changed := result["acted_on"]:
        print(f"The guard changed {changed:,} replies, which lowered their risks. Tune on a log of watching.")
    print(f"Wrote {result['file']}" if result["file"] else "No policy was written.")


def run_tune(traffic: Traffic, rate: float, out: Path, as_json: bool) -> int:
    """Returns the exit code."""
    policy, replies = traffic.policy, list(traffic.replies())
    assert policy.path is not None
    judged = Scan(traffic.path, traffic.layout, "", policy, (), None).judged()
    basins = {
        name: _tuned(replies, name, clause.threshold, rate)
        for name, clause in judged.clauses.items()
        if not isinstance(clause.source, Phrases)
    }
    if thresholds := {name: own["threshold"] for name, own in basins.items() if own["threshold"]}:
        text = with_thresholds(policy.path, policy.names, thresholds, out.parent)
        write_atomically(out, text, policy.path.stat().st_mode & 0o777)  # it may hold secrets
    result = {"basins": basins, "marked_bad": traffic.marked_bad, "acted_on": traffic.acted_on}
    result["file"] = str(out) if thresholds else None
    print(json.dumps(result)) if as_json else _summarise(result, rate)
    return 0 if thresholds else TOO_FEW
