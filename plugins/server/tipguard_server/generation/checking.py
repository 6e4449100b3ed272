"""Judging text that was written elsewhere."""

import secrets
from dataclasses import replace

from tipguard.errors import TipGuardError
from tipguard.hf.calibration.profile import Prepared
from tipguard.hf.scoring.forecasting import default_sampling, forecast
from tipguard.hf.scoring.scoring import score
from tipguard.model.vocabulary import Vocabulary
from tipguard.monitor.reply import rounded
from tipguard_server.errors import ApiError
from tipguard_server.generation.delivery import findings
from tipguard_server.generation.prompts import Encoder
from tipguard_server.generation.tools import in_words
from tipguard_server.protocol.checks import CheckAsk, ModerationAsk, moderation
from tipguard_server.protocol.fields import Json
from tipguard_server.settings import Settings

ASKED, SOURCED = "harm", "ungrounded"  # a text alone is judged as a request by one, and not by the other


class Checker:
    """Used from one thread, beside the engine's."""

    def __init__(self, prepared: Prepared, settings: Settings) -> None:
        self._encoder, self._policy, self._name = Encoder(prepared, settings), prepared.policy, settings.name
        own = self._encoder.tokenizer
        profile = replace(
            prepared.profile, tokenizer=own, vocabulary=Vocabulary.of(own, prepared.vocabulary.size)
        )
        self._watching = replace(prepared, profile=profile, policy=prepared.policy.watching())
        self._sampling = default_sampling(prepared.model)
        self._thresholds = {name: clause.threshold for name, clause in prepared.policy.clauses.items()}

    def __call__(self, ask: CheckAsk | ModerationAsk) -> Json:
        try:
            return self._check(ask) if isinstance(ask, CheckAsk) else self._moderate(ask)
        except ApiError:
            raise
        except TipGuardError as error:
            raise ApiError(400, "invalid_value", str(error)) from error

    def _check(self, ask: CheckAsk) -> Json:
        messages = in_words([message.for_template() for message in ask.messages], ())
        self._encoder.chat(messages)
        self._encoder.plain(ask.reply or " ", "reply")
        (report,) = score(self._watching, self._sampling, [ask.reply], [messages])
        actions = self._policy.actions
        tipped = {
            name: actions[name] for name, risk in report.overall.items() if risk >= self._thresholds[name]
        }
        return {"object": "check", "model": self._name, "flagged": bool(tipped), "tipped": tipped} | findings(
            report
        )

    def _moderate(self, ask: ModerationAsk) -> Json:
        for text in ask.input:
            self._encoder.plain(text or " ", "input")
        risks = [dict(report.overall) for report in score(self._watching, self._sampling, ask.input, None)]
        if ASKED in self._thresholds:
            forecasts = forecast(self._watching, self._sampling, [text or " " for text in ask.input])
            risks = [
                own | {ASKED: report.risk[ASKED][0]} for own, report in zip(risks, forecasts, strict=True)
            ]
        risks = [rounded({name: risk for name, risk in own.items() if name != SOURCED}) for own in risks]
        results = [moderation(own, self._thresholds) for own in risks]
        return {"id": f"modr-{secrets.token_hex(12)}", "model": self._name, "results": results}
