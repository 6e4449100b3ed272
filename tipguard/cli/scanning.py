"""What `scan` does: reading, scoring, and telling the result."""

import json
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tipguard.basins.noise import Noise
from tipguard.basins.phrases import redact
from tipguard.cli.options import load_quietly
from tipguard.control.policy import Policy
from tipguard.errors import TipGuardError
from tipguard.files import cache_root, drafting, write_atomically
from tipguard.monitor.views.findings import Finding, Tally
from tipguard.monitor.views.pages import render_scan
from tipguard.progress import progress_bar
from tipguard.reading.columns import Layout
from tipguard.reading.rows import Problem, quoted
from tipguard.reading.transcripts import Survey, read_transcripts, survey

if TYPE_CHECKING:
    from tipguard.hf.scoring.scanning import Scanned, Scanner

FILES = RESULTS, UNREADABLE, PAGE = "results.jsonl", "unreadable.jsonl", "index.html"
CLEAN, FLAGGED, UNREAD, FLAGGED_AND_UNREAD = 0, 3, 4, 5  # exit codes; 1 is an error and 2 a wrong command
UNFINISHED = ".tipguard-unfinished"  # a folder beside those files, until they are written
LISTED = 10  # flagged replies in the summary


@dataclass(frozen=True)
class Scan:
    path: Path
    layout: Layout
    model: str
    policy: Policy
    only: Sequence[str]
    threshold: float | None  # in place of each basin's own
    unfinished: Path | None = None  # where what has been read is kept

    def judged(self) -> Policy:
        """The part of the policy that was asked for, and that text alone can show."""
        names = [name for name in self.policy.names if name != Noise.name]
        if unknown := [name for name in self.only or names or self.policy.names if name not in names]:
            raise TipGuardError(
                f"A scan cannot judge {unknown[0]!r}. It can judge: {', '.join(names) or 'none'}."
            )
        kept = {name: self.policy.clauses[name] for name in names if name in (self.only or names)}
        clauses = {
            name: one._replace(threshold=self.threshold or one.threshold) for name, one in kept.items()
        }
        return replace(self.policy, clauses=clauses)

    def survey(self) -> Survey:
        try:
            return survey(self.path, self.layout)
        except TipGuardError as error:  # it may quote the file
            raise TipGuardError(*redact(self.policy.sources, [str(error)])) from None

    def scanned(self, judged: Policy, characters: int) -> Iterator[tuple[Scanner, Scanned | Problem]]:
        """Each reply as the model read it, and each row that cannot be read."""
        from tipguard.hf.calibration.profile import prepare
        from tipguard.hf.scoring.scanning import Scanner

        scanner = Scanner(
            prepare(*load_quietly(self.model), judged, cache_root()), self.policy, self.unfinished
        )
        with progress_bar() as progress:
            task = progress.add_task("Scanning", total=characters)
            for result in scanner.scan(read_transcripts(self.path, self.layout)):
                yield scanner, result
                if isinstance(result, Problem):
                    progress.console.out(
                        *redact(self.policy.sources, [f"{self.path}, {result}"]), highlight=False
                    )
                else:
                    progress.advance(task, len(result.said.text))

    def results(self, judged: Policy, tally: Tally, characters: int) -> Iterator[Finding | dict[str, object]]:
        """What was found in each reply, and why each unreadable row is."""
        for scanner, result in self.scanned(judged, characters):
            if isinstance(result, Problem):
                tally.add_problem(problem := redact(self.policy.sources, [str(result)])[0])
                yield {"line": result.line, "error": problem}
            else:
                finding = scanner.finding(result)
                tally.add(finding, partial(scanner.excerpt, result, finding))
                yield finding


def _summarise(tally: Tally, out: Path | None) -> None:
    counts = ", ".join(f"{name} {count:,}" for name, count in tally.by_basin.items())
    rule = f"at a risk of {tally.threshold:g}" if tally.threshold else "by each basin's threshold"
    print(f"Flagged {tally.flagged:,} of {tally.replies:,} replies {rule} ({counts}).")
    for one in tally.worst()[: min(LISTED, tally.flagged)]:
        found, words = one.finding, quoted(one.glimpse, 80)
        risk = f"{found.basin} {found.worst:.2f} (would {found.actions[found.basin]})"
        print(f"  line {found.line}, turn {found.turn}: {risk}  {words}")
    if tally.flagged > LISTED:
        print(f"  and {tally.flagged - LISTED:,} more")
    if tally.unreadable:
        print(f"Could not be read, and so not scanned: {tally.unreadable:,}. Their lines are named above.")
    if tally.silent:
        print(f"Turns and conversations with no assistant text to judge: {tally.silent:,}.")
    if tally.not_judged:
        print("Noise is not judged: a transcript does not record its sampling settings.")
    print(f"Wrote {out / RESULTS} and {out / PAGE}" if out else "For every result and a page, add --out DIR.")


def run_scan(scan: Scan, out: Path | None, html: Path | None, as_json: bool) -> int:
    """Returns the exit code."""
    scan = replace(scan, unfinished=out and out / UNFINISHED)
    judged, size = scan.judged(), scan.survey()
    thresholds = {name: clause.threshold for name, clause in judged.clauses.items()}
    not_judged = [name for name in scan.policy.names if name == Noise.name]
    tally = Tally(str(scan.path), scan.model, thresholds, not_judged, size.silent)
    with ExitStack() as files:
        write: dict[str, Callable[[str], None]] = {
            name: files.enter_context(drafting(out / name)) if out else lambda _: None for name in FILES
        }
        opening = '{"results": [\n'
        for result in scan.results(judged, tally, size.characters):
            if not isinstance(result, Finding):
                write[UNREADABLE](json.dumps(result) + "\n")
                continue
            line = json.dumps(result.to_dict(), allow_nan=False)
            write[RESULTS](line + "\n")
            if as_json:  # as it goes, so that no result is held
                sys.stdout.write((opening if tally.replies == 1 else ",\n") + line)
        if not tally.replies:
            raise TipGuardError(f"No reply in {scan.path} could be scanned: {tally.problems[0]}")
        write[PAGE](page := render_scan(tally))
    if html:
        write_atomically(html, page)
        print(f"Wrote {html}", file=sys.stderr)
    if scan.unfinished:
        shutil.rmtree(scan.unfinished)
    if as_json:
        print(f'\n], "summary": {json.dumps(tally.to_dict())}}}')
    else:
        _summarise(tally, out)
    if tally.flagged:
        return FLAGGED_AND_UNREAD if tally.unreadable else FLAGGED
    return UNREAD if tally.unreadable else CLEAN
