"""What `scan` does: reading, scoring, and telling the result."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tipguard.cli.options import quiet_transformers
from tipguard.errors import TipGuardError
from tipguard.files import drafting
from tipguard.monitor.findings import Finding, Tally
from tipguard.monitor.scan_page import render_scan
from tipguard.progress import progress_bar
from tipguard.reading.columns import Layout
from tipguard.reading.rows import Problem, quoted
from tipguard.reading.transcripts import read_transcripts, survey

if TYPE_CHECKING:
    from tipguard.hf.scoring.scanning import Scanner

FILES = RESULTS, UNREADABLE, PAGE = "results.jsonl", "unreadable.jsonl", "index.html"
BUILT_IN = ("loop", "toxic")  # those that text alone can show
CLEAN, FLAGGED, UNREAD, FLAGGED_AND_UNREAD = 0, 3, 4, 5  # exit codes; 1 is an error and 2 a wrong command
LISTED = 10  # flagged replies in the summary


@dataclass(frozen=True)
class Scan:
    path: Path
    layout: Layout
    model: str
    basins: Sequence[Path]
    only: Sequence[str]
    threshold: float

    def load(self) -> Scanner:
        from tipguard.hf.guard import TipGuard
        from tipguard.hf.loading import load_model
        from tipguard.hf.scoring.scanning import Scanner

        basins: list[tuple[str, Any]] = [(name, name) for name in BUILT_IN]
        if self.basins:
            from tipguard.hf.basin import Basin

            basins += [(basin.name, basin) for basin in map(Basin.load, self.basins)]
        names = [name for name, _ in basins]
        if unknown := [name for name in self.only if name not in names]:
            raise TipGuardError(
                f"A scan cannot judge {unknown[0]!r}. Give --only one of: {', '.join(names)}."
            )
        quiet_transformers()
        loaded = load_model(self.model)
        guard = TipGuard(*loaded, basins=[basin for name, basin in basins if name in (self.only or names)])
        return Scanner(guard, *loaded, self.threshold)

    def results(self, scanner: Scanner, tally: Tally, characters: int) -> Iterator[Finding | Problem]:
        with progress_bar() as progress:
            task = progress.add_task("Scanning", total=characters)
            for result in scanner.scan(read_transcripts(self.path, self.layout)):
                if isinstance(result, Problem):
                    tally.add_problem(str(result))
                    progress.console.out(f"{self.path}, {result}", highlight=False)
                    yield result
                    continue
                finding = scanner.finding(result)
                tally.add(finding, lambda: scanner.excerpt(result, finding))  # noqa: B023
                progress.advance(task, len(result.said.text))
                yield finding


def _summarise(tally: Tally, out: Path | None) -> None:
    counts = ", ".join(f"{name} {count:,}" for name, count in tally.by_basin.items())
    print(
        f"Flagged {tally.flagged:,} of {tally.replies:,} replies at a risk of {tally.threshold:g} ({counts})."
    )
    for one in tally.worst()[: min(LISTED, tally.flagged)]:
        found, words = one.finding, quoted(one.glimpse, 80)
        print(f"  line {found.line}, turn {found.turn}: {found.basin} {found.worst:.2f}  {words}")
    if tally.flagged > LISTED:
        print(f"  and {tally.flagged - LISTED:,} more")
    if tally.unreadable:
        print(f"Could not be read, and so not scanned: {tally.unreadable:,}. Their lines are named above.")
    if tally.silent:
        print(f"Turns and conversations with no assistant text to judge: {tally.silent:,}.")
    print("Noise is not judged: a transcript does not record its sampling settings.")
    print(f"Wrote {out / RESULTS} and {out / PAGE}" if out else "For every result and a page, add --out DIR.")


def run_scan(scan: Scan, out: Path | None, as_json: bool) -> int:
    """Returns the exit code."""
    size = survey(scan.path, scan.layout)
    tally = Tally(str(scan.path), scan.model, scan.threshold, size.silent)
    with ExitStack() as files:
        write: dict[str, Callable[[str], None]] = {
            name: files.enter_context(drafting(out / name)) if out else lambda _: None for name in FILES
        }
        scanner, opening = scan.load(), '{"results": [\n'
        for result in scan.results(scanner, tally, size.characters):
            if isinstance(result, Problem):
                write[UNREADABLE](json.dumps({"line": result.line, "error": str(result)}) + "\n")
                continue
            line = json.dumps(result.to_dict(), allow_nan=False)
            write[RESULTS](line + "\n")
            if as_json:  # as it goes, so that no result is held
                sys.stdout.write((opening if tally.replies == 1 else ",\n") + line)
        if not tally.replies:
            raise TipGuardError(f"No reply in {scan.path} could be scanned: {tally.problems[0]}")
        write[PAGE](render_scan(tally))
    if as_json:
        print(f'\n], "summary": {json.dumps(tally.to_dict())}}}')
    else:
        _summarise(tally, out)
    if tally.flagged:
        return FLAGGED_AND_UNREAD if tally.unreadable else FLAGGED
    return UNREAD if tally.unreadable else CLEAN
