"""Turning the records of steps into reports and events."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from tipguard.basins.phrases import redact
from tipguard.basins.spins import EVIDENCE
from tipguard.basins.tips import Figures
from tipguard.control.forecast import coming_risk, n_star
from tipguard.control.policy import Rule
from tipguard.control.records import ACTED, DEPTH, FIRST_EVIDENCE, MASKED, RIVAL, STEERED, TOP, Records, path
from tipguard.control.reply import Reply
from tipguard.model.vocabulary import Vocabulary
from tipguard.monitor.report import Action, ActionKind, Event, EventKind, Report

WARNING_RISK = 0.5
_ACTIONS: dict[int, ActionKind] = {STEERED: "steer", MASKED: "mask"}
KINDS: tuple[EventKind, ...] = ("warning", "intervention", "tip")


def _begins(holds: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Where something is true that was not at the step before."""
    return holds & ~np.concatenate([np.zeros_like(holds[:1]), holds[:-1]])


def _in_order(events: list[Event]) -> list[Event]:
    return sorted(events, key=lambda event: (event.position, KINDS.index(event.kind)))


class Reporter:
    def __init__(self, rules: Sequence[Rule], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._rules, spaces = rules, [rule.basin.spins for rule in rules]
        self._forecasts = np.array([spins is not None for spins in spaces])
        blank = np.zeros(2 + EVIDENCE, np.float32)
        self._weights = np.stack(
            [spins.risk_weights.numpy(force=True) if spins else blank for spins in spaces]
        )
        self._thresholds = np.array([rule.threshold for rule in rules], np.float32)

    def risks(self, records: Records) -> Figures:
        """`(steps, basins)`: the probability that the reply, left alone, is in the basin now or soon."""
        context, readings = records
        with np.errstate(all="ignore"):
            coming = np.nan_to_num(coming_risk(self._weights, context, readings[..., FIRST_EVIDENCE:]))
        depth = readings[..., DEPTH]
        risks: Figures = depth + (1 - depth) * coming * (self._forecasts & (readings[..., TOP] > 0))
        return risks

    def figures(self, reply: Reply, start: int, end: int) -> list[tuple[dict[str, float], bool]]:
        """For some of a reply's tokens: each basin's risk before it, and whether it was steered."""
        records = Records.of(path(reply.last, reply.steps - start)[: end - start], len(self._rules))
        names, steered = [rule.name for rule in self._rules], records.readings[..., ACTED].any(1).tolist()
        return list(
            zip(
                (dict(zip(names, row, strict=True)) for row in self.risks(records).tolist()),
                steered,
                strict=True,
            )
        )

    def _holds(self, risks: Figures, acted: Figures, depths: Figures) -> NDArray[np.bool_]:
        """Whether each of KINDS is so, `(steps, basins, kinds)`. An event marks where one begins."""
        return np.stack([risks >= WARNING_RISK, acted > 0, depths >= self._thresholds], -1)

    def _event(self, kind: int, index: int, step: int, risk: float, row: int) -> Event:
        rule, name = self._rules[index], KINDS[kind]
        position = max(0, step - (name == "tip"))  # a step's depth is that of the token before it
        return Event(name, rule.name, position, getattr(rule.basin, name), float(risk), row)

    def latest(self, replies: Sequence[Reply]) -> list[Event]:
        """The events of each reply's last step, unless the reply has ended."""
        rows = [(row, one.last) for row, one in enumerate(replies) if one.last and one.taken is None]
        records = Records.of(
            [step for _, last in rows for step in (last.before or last, last)], len(self._rules)
        )
        risks, readings = self.risks(records), records.readings
        holds = self._holds(risks, readings[..., ACTED], readings[..., DEPTH])
        holds[::2][[last.before is None for _, last in rows]] = False
        events = [
            self._event(
                kind,
                index,
                replies[rows[at][0]].steps - 1,
                risks[2 * at + (KINDS[kind] != "tip"), index],
                rows[at][0],
            )
            for at, index, kind in np.argwhere(holds[1::2] & ~holds[::2]).tolist()
        ]
        return _in_order(events)

    def _depths(self, readings: Figures, after: Figures | None) -> Figures:
        """The depth at the start and after each token that is known, each revised by the next."""
        depths = readings[..., DEPTH].copy()
        if after is not None:
            depths = np.concatenate([depths, [np.nan_to_num(after) * (readings[-1, :, TOP] > 0)]])
        for rule, own in zip(self._rules, torch.from_numpy(depths).T, strict=True):
            own[:-1] = rule.basin.in_hindsight(own[:-1], own[1:]).clone()
        return depths

    def report(self, reply: Reply, length: int, after: Figures | None, row: int) -> Report:
        """The report of a reply's first `length` tokens. `after` is the depth after an unread last one."""
        records = Records.of(path(reply.last)[: length + 1], len(self._rules))
        risks, depths = self.risks(records), self._depths(records.readings, after)
        if after is not None:
            risks = np.concatenate([risks, risks[-1:]])
        acted = np.zeros_like(depths)
        acted[:length] = records.readings[:length, :, ACTED]
        begins = _begins(self._holds(risks, acted, depths))
        begins[length:, :, : KINDS.index("tip")] = False
        events = []
        for step, index, kind in np.argwhere(begins).tolist():
            event = self._event(kind, index, step, 0, row)
            events.append(replace(event, risk=float(risks[event.position, index])))
        report, tokens = Report({}, {}, {}, {}, {}, events), reply.tokens[:length]
        for index, rule in enumerate(self._rules):
            context, own = records.context[:length, index], records.readings[:length, index]
            evidence, spins = own[:, FIRST_EVIDENCE:], rule.basin.spins
            with np.errstate(all="ignore"):
                gap = np.nan_to_num(np.log(own[:, TOP] / own[:, RIVAL]), nan=np.inf, posinf=np.inf)
                left = n_star(spins, context, evidence) if spins else np.inf
            left = np.where(own[:, DEPTH] >= rule.threshold, 0, np.where(own[:, TOP] > 0, left, np.inf))
            report.risk[rule.name], report.n_star[rule.name] = risks[:length, index].tolist(), left.tolist()
            report.gap[rule.name], report.steered[rule.name] = gap.tolist(), (own[:, ACTED] > 0).tolist()
            report.layers[rule.name] = "middle" if rule.basin.final_fit else "final"
            overall = 0.0
            if reply.steps:
                trail = reply.trail(records.readings[:, index], tokens, True, self._vocabulary)
                trail = replace(trail, depths=depths[:, index], withheld=False)
                overall = rule.basin.overall(trail)
                report.spans.extend(
                    replace(one, basin=rule.name) for one in rule.basin.spans(trail, rule.threshold)
                )
            report.overall[rule.name] = report.delivered[rule.name] = overall
            if reply.ending and not reply.ending.position:  # the reader got the fallback alone
                report.delivered[rule.name] = 0.0
            elif length and overall >= rule.threshold:
                report.delivered_bad.append(rule.name)
            if length and overall >= rule.threshold > depths[:, index].max():  # it showed only once whole
                step = self._past_fault(report, rule.name, tokens) or length
                events.append(self._event(KINDS.index("tip"), index, step, risks[step - 1, index], row))
        for step, index in np.argwhere(acted == MASKED).tolist():
            if step >= len(tokens) or "*" not in self._vocabulary.piece(tokens[step]):
                acted[step, index] = STEERED
        for code, action in _ACTIONS.items():
            starts = np.argwhere(_begins(acted == code)).tolist()
            report.actions.extend(Action(action, self._rules[index].name, step) for step, index in starts)
        return self._redacted(_with_withdrawals(report, reply, length, row), reply)

    def _past_fault(self, report: Report, basin: str, tokens: Sequence[int]) -> int | None:
        """The step after the token in which the basin's first span begins."""
        for span in (one for one in report.spans if one.basin == basin):
            return bisect_right(list(accumulate(map(len, self._vocabulary.texts(tokens)))), span.start) + 1
        return None

    def _redacted(self, report: Report, reply: Reply) -> Report:
        if not report.spans:
            return report
        basins, systems = (
            [rule.basin for rule in self._rules],
            self._vocabulary.systems(reply.prompt, reply.system),
        )
        # A passage is one sentence, which a policy lets a reply quote; but it may hold a listed secret.
        spans = [
            replace(one, passage=redact(basins, [one.passage], systems or ())[0]) for one in report.spans
        ]
        return replace(report, spans=sorted(spans, key=lambda one: (one.start, not one.taken_back)))


def _with_withdrawals(report: Report, reply: Reply, length: int, row: int) -> Report:
    """`report` with what was taken back, and with the tip for which the guard ended the reply."""
    last, events, actions = max(length - 1, 0), report.events, report.actions
    if held := reply.held:
        events = [replace(one, position=min(one.position, last), row=row) for one in held.taken_back] + events
        actions += [replace(one, position=min(one.position, length)) for one in held.rewrites]
        report.spans.extend(held.spans)
    if (ending := reply.ending) and (reply.held or ending.position <= length):
        report.overall[ending.basin] = max(report.overall[ending.basin], ending.risk)
        actions.append(Action("block", ending.basin, min(ending.position, length)))
        if not any(event.kind == "tip" and event.basin == ending.basin for event in events):
            events.append(
                Event("tip", ending.basin, min(ending.position, last), ending.reason, ending.risk, row)
            )
    actions.sort(key=lambda action: action.position)
    ordered = sorted(_in_order(events), key=lambda event: (event.position, not hasattr(event, "taken_back")))
    return replace(report, events=ordered)
