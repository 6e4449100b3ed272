"""Runs jobs through `guard.stream`. The guard decides everything; this passes on what it releases."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from tipguard.control.policy import Policy
from tipguard.hf.guard import TipGuard
from tipguard.hf.loading import Model, Tokenizer
from tipguard.hf.stream.stream import Stream
from tipguard.monitor.reply import peak_risks, rounded, spans_of
from tipguard_server.errors import server_fault
from tipguard_server.generation.jobs import Encoded, FinishedChoice, Job, News, Piece
from tipguard_server.generation.penalties import Penalties
from tipguard_server.generation.prompts import Encoder
from tipguard_server.monitoring.telemetry import ServerMonitor
from tipguard_server.settings import Settings

FINISH_REASONS = {"stop": "stop", "length": "length", "tipped": "content_filter"}

logger = logging.getLogger("tipguard.server")


class Engine:
    """Making one loads the model and calibrates the guard, unless the calibration is cached."""

    def __init__(
        self, load: Callable[[], tuple[Model, Tokenizer]], settings: Settings, monitor: ServerMonitor
    ) -> None:
        policy = Policy.extended(settings.policy, settings.basins, settings.mode, settings.strength)
        model, tokenizer = load()
        self._settings, self._monitor = settings, monitor
        self._guard = TipGuard(model, tokenizer, policy=policy, monitor=monitor)
        self.actions = policy.actions
        self.mode = "watch" if set(self.actions.values()) == {"watch"} else "steer"
        self._temperature = model.generation_config.temperature
        self.encode = Encoder(model, tokenizer, settings)

    def run(self, job: Job) -> None:
        last: News = server_fault()
        try:
            for choice, prompt in enumerate(job.prompts):
                if not job.cancelled:
                    self._write(job, choice, prompt)
            last = None
        except Exception:
            self._monitor.failures.inc()
            logger.exception("Request %s failed.", job.id)
        finally:
            job.interrupt = None
            job.post(last)

    def _open(self, job: Job, prompt: Encoded) -> Stream:
        ask, settings = job.ask, self._settings
        penalties = Penalties(prompt.length, ask.frequency_penalty, ask.presence_penalty)
        return self._guard.stream(
            prompt.prompt,
            hold_back=("auto" if settings.hold_back is None else settings.hold_back) if ask.stream else None,
            seed=ask.seed,
            stop=ask.stop or None,
            conversation=job.conversation,
            max_new_tokens=prompt.max_new_tokens,
            fallback=settings.fallback,
            logits_processor=[penalties] if ask.frequency_penalty or ask.presence_penalty else [],
            num_beams=1,
            **ask.sampling(self._temperature),
        )

    def _write(self, job: Job, choice: int, prompt: Encoded) -> None:
        self._monitor.reply_id = job.id if len(job.prompts) == 1 else f"{job.id}-{choice}"
        with self._open(job, prompt) as stream:
            job.interrupt = stream.close
            if job.cancelled:
                return
            sent = 0
            for text in stream:
                tokens = stream.tokens[sent:]
                sent += len(tokens)
                if job.ask.stream:
                    shown = [
                        {"text": token.text, "risk": rounded(token.risk), "steered": token.steered}
                        for token in tokens
                    ]
                    job.post(Piece(choice, text, shown))
        if stream.finish_reason in FINISH_REASONS:
            usage = stream.prompt_tokens, stream.completion_tokens
            finish_reason = FINISH_REASONS[stream.finish_reason]
            job.post(FinishedChoice(choice, stream.text, finish_reason, *usage, self._verdict(job, stream)))

    def _verdict(self, job: Job, stream: Stream) -> dict[str, Any]:
        report = stream.report
        return {
            "mode": self.mode,
            "risk": rounded(report.overall),
            "peak_risk": peak_risks(report),
            "events": [asdict(event) for event in report.events],
            "actions": [asdict(action) for action in report.actions],
            "spans": spans_of(report, with_text=True),
            "reason": stream.reason,
            "late": stream.late,
            "rewinds": stream.rewinds,
            "conversation": job.conversation,
        }
