"""Turning what the guard releases of one reply into its job's news."""

import json
import secrets
from dataclasses import asdict, replace

from tipguard.hf.calibration.profile import Prepared
from tipguard.hf.stream.writing import FinishReason, Token, Writing
from tipguard.monitor.reply import peak_risks, rounded, spans_of
from tipguard.monitor.report import Report
from tipguard_server.generation.jobs import FinishedChoice, Job, Likely, Piece
from tipguard_server.protocol.fields import Json

LEAST_LOGPROB = -9999.0  # JSON has no infinity


def findings(report: Report) -> Json:
    return {
        "risk": rounded(report.overall),
        "peak_risk": peak_risks(report),
        "events": [asdict(event) for event in report.events],
        "spans": spans_of(report, with_text=True),
    }


def _as_call(call: Json) -> Json:
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


class Delivery:
    def __init__(self, prepared: Prepared, job: Job, index: int) -> None:
        self._job, self._index, (request, self._structure) = job, index, job.choices[index]
        request = replace(request, conversation=job.conversation)
        self.writing = Writing(prepared, request, self._send, lambda: job.cancelled)
        self._tokens: list[Token] = []
        self._posted = 0  # of those

    def _logprobs(self, start: int) -> list[Likely]:
        """Those of the answer's tokens."""
        piece, parted = self.writing.prepared.vocabulary.piece, self.writing.request.form
        return [
            [(piece(token), max(value, LEAST_LOGPROB)) for token, value in found]
            for found, own in zip(self.writing.logprobs[start:], self._tokens[start:], strict=False)
            if (own.text if parted else piece(found[0][0]))
        ]

    def _post(self, rest: tuple[str, str] = ("", "")) -> None:
        tokens = self._tokens[self._posted :]
        text, reasoning = "".join(one.text for one in tokens), "".join(one.reasoning for one in tokens)
        if self._job.ask.stream and (text or reasoning or any(rest)):
            shown = [{"text": one.text, "risk": rounded(one.risk), "steered": one.steered} for one in tokens]
            self._job.post(
                Piece(self._index, text + rest[0], reasoning + rest[1], shown, self._logprobs(self._posted))
            )
            self._posted = len(self._tokens)

    def _send(self, tokens: list[Token]) -> None:
        self._tokens += tokens
        if not self._structure:
            self._post()

    def _fallback(self, report: Report) -> str:
        """For a structure that is withheld: that of the basin which ended or masked it."""
        writing = self.writing
        if writing.reply.ending:
            return writing.reply.ending.fallback.lstrip()
        name = next(action.basin for action in report.actions if action.kind == "mask")
        own = next(rule.fallback for rule in writing.replies.rules if rule.name == name)
        return own if writing.request.fallback is None else writing.request.fallback

    def finish(self, reason: FinishReason, mode: str) -> None:
        writing, tokens, rest = self.writing, self._tokens, self.writing.rest
        report, ending, calls, refusal = (
            writing.report(len(tokens)),
            writing.reply.ending,
            writing.calls,
            None,
        )
        text, finish_reason = "".join(one.text for one in tokens), "content_filter" if ending else reason
        if (self._structure or calls) and not writing.is_whole:
            calls, finish_reason, refusal = [], "content_filter", self._fallback(report)
        if self._structure == "call" and finish_reason == "stop":
            calls = [json.loads(text)]
        if shown := not (self._structure and (calls or refusal is not None)):
            self._post(rest)
        calls = list(
            map(_as_call, calls if getattr(self._job.ask, "parallel_tool_calls", True) else calls[:1])
        )
        verdict = findings(report) | {
            "mode": mode,
            "actions": [asdict(action) for action in report.actions],
            "reason": ending and ending.reason,
            "late": bool(ending and ending.late),
            "rewinds": writing.reply.rewinds,
            "conversation": self._job.conversation,
        }
        self._job.post(
            FinishedChoice(
                self._index,
                text + rest[0] if shown else "",
                "".join(one.reasoning for one in tokens) + rest[1],
                calls,
                refusal,
                self._logprobs(0) if shown else [],
                "tool_calls" if calls and finish_reason == "stop" else finish_reason,
                len(writing.request.prompt),
                len(tokens),
                sum(bool(one.reasoning) for one in tokens),
                verdict,
            )
        )
