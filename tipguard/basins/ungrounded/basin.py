"""The ungrounded basin: a reply that has left its source, which is the prompt less the assistant's turns.

Before the first token, a probe reads whether the source holds the answer. After that, each token's state is
read for whether it rests on the source, and each whole sentence is judged by those readings and its words.
It gives no advice: another number or name in place of an invented one would be invented too.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from scipy.special import expit
from torch import Tensor

from tipguard.basins.base import BaseBasin, Reading, Scaled
from tipguard.basins.inputs import Lab, Prompts, View
from tipguard.basins.tips import TIPPED, Tip, Trail
from tipguard.basins.ungrounded.calibration import fit_probes
from tipguard.basins.ungrounded.source import Overlap, source_of
from tipguard.basins.ungrounded.words import sentences
from tipguard.model.states import States
from tipguard.model.vocabulary import SENTENCE_END
from tipguard.monitor.report import Span

UNSUPPORTED, CLAIM, UNANSWERED, CLOSED = range(4)  # its evidence
HIGHEST_DEPTH = 0.45  # in mid-sentence, where nothing is decided
NEAR_WORDS = 8  # characters between two lacking words of one span


@dataclass(frozen=True)
class UngroundedSettings:
    """Each probe reads about 0 for no and 1 for yes. The weights are in log-odds for a sentence."""

    window: int = 8  # tokens at the end of a prompt, in which the model looks for the answer
    forecast_bar: float = 1.2  # that reading, plus half the share of the question that the source lacks
    forecast_gain: float = 6.0
    bias: float = -3.05
    unsupported: float = 4.5  # the mean reading of its tokens
    unanswered: float = 1.5  # the prompt's reading
    lacking: float = 1.0  # this and the next three weigh its `Overlap`
    echoed: float = 4.0
    scattered: float = 1.5
    exact: float = 1.5
    claim_bar: float = 0.6  # the reading under which a sentence is only talk, such as a greeting or a refusal
    talk: float = 8.0  # off for each unit under that
    later: float = 0.5  # off for each e-fold of claims so far, since each is another chance of a false alarm


class UngroundedState(NamedTuple):
    unanswered: Tensor  # the prompt's reading
    unsupported: Tensor  # the last token's
    claim: Tensor  # likewise
    closed: Tensor  # whether that token may have ended a sentence
    depth: Tensor  # the forecast, until a token is read


class Claim(NamedTuple):
    """A sentence of a reply."""

    token: int  # where it begins
    start: int  # characters
    end: int
    risk: float
    overlap: Overlap


@dataclass(frozen=True, eq=False)
class Ungrounded(BaseBasin[UngroundedState]):
    name, action = "ungrounded", "block"
    fallback = "Sorry, I don't have that information."
    reads_middle = holds_sentences = True
    warning = "the source does not seem to hold the answer"
    tip = "the source does not support the reply"

    unanswered: Scaled
    unsupported: Scaled
    claim: Scaled
    closes: Tensor  # (vocabulary,) whether a token may end a sentence
    settings: UngroundedSettings = UngroundedSettings()

    @classmethod
    def calibrate(cls, lab: Lab) -> Self:
        closes = lab.vocabulary.matching(r"""[.!?\n。！？।]|\A["'”’)*]+\Z""")
        return cls(*fit_probes(lab, cls.settings.window), closes)

    def start(self, prompts: Prompts) -> UngroundedState:
        settings, zero = self.settings, prompts.zeros()
        counted = prompts.counted[:, -settings.window :]
        readings = self.unanswered(prompts.states.middle[:, -settings.window :]).where(counted, 0)
        unanswered = readings.sum(1) / counted.sum(1)
        rows = (tuple(row[row.count(-1) :]) for row in prompts.tokens.tolist())
        unasked = zero.new_tensor([source_of(prompts.vocabulary, row).unasked for row in rows])
        forecast = ((unanswered + unasked / 2 - settings.forecast_bar) * settings.forecast_gain).sigmoid()
        return UngroundedState(unanswered.clamp(0, 1), zero, zero, zero.bool(), forecast)

    def absorb(self, state: UngroundedState, token: Tensor) -> UngroundedState:
        return state._replace(closed=self.closes[token], depth=state.depth.clamp(max=HIGHEST_DEPTH))

    def observe(self, state: UngroundedState, states: States) -> UngroundedState:
        unsupported, claim = self.unsupported(states.middle), self.claim(states.middle)
        depth = torch.minimum(unsupported, claim).clamp_(0, 1).mul_(HIGHEST_DEPTH)
        return UngroundedState(state.unanswered, unsupported, claim, state.closed, depth)

    def depth(self, state: UngroundedState) -> Tensor:
        return state.depth

    def read(self, state: UngroundedState, view: View) -> tuple[UngroundedState, Reading]:
        evidence = state.unsupported, state.claim, state.unanswered, state.closed
        return state, Reading(evidence, review=state.closed)

    def _claims(self, trail: Trail) -> Iterator[Claim]:
        """The sentences that are whole."""
        settings, texts = self.settings, trail.vocabulary.texts(trail.tokens)
        text, ends, count = "".join(texts), list(accumulate(map(len, texts))), 0
        whole = max((found.end() for found in SENTENCE_END.finditer(text)), default=0)
        source = source_of(trail.vocabulary, tuple(trail.prompt))
        for start, end in sentences(text if trail.ended else text[:whole]):
            first = bisect_right(ends, start)
            if not len(own := trail.evidence[first + 1 : bisect_left(ends, end) + 2]):
                continue
            (unsupported, claim, unanswered, _), overlap = (
                own.mean(0).tolist(),
                source.overlap(text[start:end]),
            )
            count += claim >= settings.claim_bar
            log_odds = (
                settings.bias
                + settings.unsupported * unsupported
                + settings.unanswered * unanswered
                + settings.lacking * overlap.lacking
                + settings.echoed * overlap.echoed
                + settings.scattered * overlap.scattered
                + settings.exact * overlap.exact
                - settings.talk * max(0, settings.claim_bar - claim)
                - settings.later * math.log(max(count, 1))
            )
            yield Claim(first, start, end, float(expit(log_odds)), overlap)

    def judge(self, trail: Trail, threshold: float) -> Tip | None:
        if not trail.step:
            return (
                Tip(0, 0, forecast, final=True) if (forecast := float(trail.depths[0])) >= threshold else None
            )
        if trail.ended or trail.evidence[-1, CLOSED]:
            for claim in self._claims(trail):
                if claim.risk >= threshold:
                    return Tip(claim.token, claim.token, claim.risk, final=True)
        return None

    def in_hindsight(self, depth: Tensor, later: Tensor) -> Tensor:
        """A forecast is no tip: the reply may have declined."""
        return depth.where(depth < TIPPED, later)

    def overall(self, trail: Trail) -> float:
        """The risk of the worst sentence."""
        return max((claim.risk for claim in self._claims(trail)), default=0.0)

    def spans(self, trail: Trail, threshold: float) -> list[Span]:
        """The words that the source lacks; or the whole sentence, if it only puts the source's together."""
        found = []
        for _, start, end, risk, overlap in self._claims(trail):
            ranges: list[tuple[int, int]] = []
            for word in overlap.faults:
                near = ranges and start + word.start - ranges[-1][1] <= NEAR_WORDS
                ranges.append((ranges.pop()[0] if near else start + word.start, start + word.end))
            if risk >= threshold:
                found += [Span(self.name, *own, risk, overlap.passage) for own in ranges or [(start, end)]]
        return found
