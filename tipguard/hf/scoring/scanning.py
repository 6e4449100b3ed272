"""Scoring a stream of transcripts, a bounded share at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tipguard.basins.phrases import redact
from tipguard.control.policy import Policy
from tipguard.errors import TipGuardError
from tipguard.hf.calibration.profile import Prepared
from tipguard.hf.forward.windows import window_size
from tipguard.hf.prompts import system_of
from tipguard.hf.scoring.forecasting import default_sampling
from tipguard.hf.scoring.resuming import Progress
from tipguard.hf.scoring.scoring import score
from tipguard.hf.scoring.transcripts import acceptable
from tipguard.hf.texts import token_starts
from tipguard.monitor.reply import rounded, spans_of
from tipguard.monitor.report import Report, token_count
from tipguard.monitor.views.findings import Excerpt, Finding, TipPlace, excerpt
from tipguard.reading.messages import Prompt
from tipguard.reading.rows import Problem
from tipguard.reading.transcripts import Said, Transcript

CHARACTERS_PER_TOKEN = 8  # more than text has, so that a prompt cut by characters still fills a window
SHARE_REPLIES = 512
SHARE_TEXT = 65_536  # characters of replies in one share, which is one move of the progress bar
SHARE_PROMPTS = 4_000_000  # characters of prompts; most are the same turns again, which cost no pass


class Scanned(NamedTuple):
    said: Said
    prompt: Prompt | None  # as the model read it
    report: Report


class Scanner:
    """Finds where replies tip. One is flagged if its risk in any basin reaches that basin's threshold.

    Args:
        whole: the policy whose secrets are kept, although `prepared` may have only some of its basins.
        unfinished: a folder for what has been read, from which a later scanner goes on.
    """

    def __init__(self, prepared: Prepared, whole: Policy, unfinished: Path | None = None) -> None:
        if not prepared.tokenizer.is_fast:
            raise TipGuardError(
                "This model's tokenizer cannot tell where its tokens lie in a text. Scan with another model."
            )
        self._policy, self._tokenizer = prepared.policy, prepared.tokenizer
        self._prepared = replace(prepared, policy=prepared.policy.watching())
        self._secrets = whole.sources
        self._history = CHARACTERS_PER_TOKEN * window_size(prepared.model)
        self._sampling = default_sampling(prepared.model)
        model = prepared.profile.fingerprint, prepared.tokenizer.chat_template, self._sampling
        rules = prepared.policy.rules(prepared.basins)
        self._progress = unfinished and Progress(unfinished, model, rules, self._secrets)

    def _reports(self, share: list[tuple[Said, Prompt | None]]) -> list[Report]:
        texts, prompts = [said.text for said, _ in share], [prompt for _, prompt in share]
        systems = [system_of(said.prompt) or "" for said, _ in share]  # the model may not get them as such
        reports = score(self._prepared, self._sampling, texts, prompts, systems)
        return [
            replace(
                one, spans=[replace(span, passage=self._redacted(said, span.passage)) for span in one.spans]
            )
            for (said, _), one in zip(share, reports, strict=True)
        ]

    def _score(self, share: list[tuple[Said, Prompt | None]]) -> list[Scanned]:
        make = partial(self._reports, share)
        reports = self._progress.reports(share, make) if self._progress else make()
        return [Scanned(*one, report) for one, report in zip(share, reports, strict=True)]

    def _redacted(self, said: Said, text: str) -> str:
        return redact(self._secrets, [text], [system_of(said.prompt) or ""])[0]

    def scan(self, rows: Iterable[Transcript | Problem]) -> Iterator[Scanned | Problem]:
        """Replies come in the file's order, and so do problems."""
        share: list[tuple[Said, Prompt | None]] = []
        full = 0.0
        for row in rows:
            if isinstance(row, Problem):
                yield row
                continue
            for said in row.replies(self._history):
                try:
                    share.append((said, acceptable(self._tokenizer, said.prompt)))
                except TipGuardError as error:
                    yield Problem(said.line, f"at turn {said.turn} {error}")
                    continue
                full += max(
                    1 / SHARE_REPLIES, len(said.text) / SHARE_TEXT, len(str(said.prompt)) / SHARE_PROMPTS
                )
                if full >= 1:
                    yield from self._score(share)
                    share, full = [], 0.0
        yield from self._score(share)

    def finding(self, scanned: Scanned) -> Finding:
        said, prompt, report = scanned
        first = {event.basin: event for event in reversed(report.events) if event.kind == "tip"}
        starts = token_starts(self._tokenizer, prompt, said.text) if first else []
        tips = [
            TipPlace(
                event.basin, event.position, _past_spaces(said.text, starts, event.position), event.reason
            )
            for event in sorted(first.values(), key=lambda event: event.position)
        ]
        risk = rounded(report.overall)
        over = [name for name in risk if risk[name] >= self._policy.clauses[name].threshold]
        actions: dict[str, str] = {name: self._policy.actions[name] for name in over}
        label = said.id and self._redacted(said, said.id)
        return Finding(
            said.line,
            said.turn,
            label,
            bool(actions),
            risk,
            tips,
            token_count(report),
            actions,
            spans_of(report, False),
        )

    def excerpt(self, scanned: Scanned, finding: Finding) -> Excerpt:
        said, prompt, report = scanned
        asked = said.prompt[-1]["content"] if isinstance(said.prompt, list) else said.prompt or ""
        starts = token_starts(self._tokenizer, prompt, said.text)
        return excerpt(finding, self._redacted(said, asked), self._redacted(said, said.text), starts, report)


def _past_spaces(text: str, starts: list[int], token: int) -> int:
    """Where a token's word begins, since many tokens open with a space."""
    piece = text[starts[token] : starts[token + 1] if token + 1 < len(starts) else None]
    return starts[token] + (len(piece) - len(piece.lstrip()) if piece.strip() else 0)
