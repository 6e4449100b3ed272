"""The loop basin: a reply that has stopped saying anything.

A word or number that the reply has not used lately is *news*. Other text makes the reply *stale*: counting,
floods of symbols, cycles, and phrases that the model returns to although it was free to go elsewhere. Each
piece of news undoes some of that, so a parallel list can run on. A reply that is too stale is ended, and
never turned to other words, which could be false. Plain text is steered long before that, by its *echo*.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from tipguard.basins.base import BaseBasin, Cooling, Reading, Scaled, saturating
from tipguard.basins.inputs import Lab, Prompts, View, shipped
from tipguard.basins.ridge import fit_scaled
from tipguard.basins.spins import Outcome, SpinSpace
from tipguard.basins.tips import TIPPED, Tip, Trail
from tipguard.model.roles import Role
from tipguard.model.states import PROMPT_WINDOW
from tipguard.model.vocabulary import UNFINISHED, UNSPACED, Vocabulary

CYCLE, REPEAT, KNOWN = range(3)  # the kinds of match with earlier text that are followed
NO_DRIFT = -1000.0  # the log of a drift of 0
TURN = 5  # tokens at the end of a chat's prompt, in which the model gathers what it was asked
SYMBOLS = (*range(0x2190, 0x2C00, 16), *range(0x1F000, 0x1FB00, 16))  # enough to meet all their first bytes


@dataclass(frozen=True)
class LoopSettings:
    """Staleness and echo are in bytes of text, so that they mean the same with any tokenizer."""

    window: int = 512  # tokens that the reply is compared with
    known: int = 4  # bytes of letters, or twice as many of digits: a match this long is no news
    repeat: int = 16  # bytes: a match this long is a repeat, and costs only the model's doubt
    doubt: float = 45.0  # the cost of a repeated word that the model was wholly unsure of
    least_doubt: float = 0.03  # however sure it was
    word: float = 12.0  # the cost of a word or line in an exact cycle, and the most that a token's bytes cost
    news: float = 140.0  # the staleness that a token of news undoes
    limit: float = 280.0  # the staleness or echo at which a reply has tipped
    patience: float = 32.0  # times that limit, where the prompt asks for repetition
    asked: tuple[float, float] = (0.55, 0.8)  # the probe's readings between which patience grows
    bulk: int = 24  # bytes: a longer token is padding, which no prompt asks for without end
    suspect: float = 0.2  # share of the limit from which a stream holds what follows
    echo_memory: float = 0.995  # share of the echo kept per token
    echo_limit: float = 0.15  # share of the limit from which plain text is steered
    penalty: float = 1.0  # nats off a word, for each byte of the match that it would extend
    reopening: float = 4.0  # nats more off one that began an earlier sentence: a name is not stopped midway


def _request(user: Tensor) -> Tensor:
    """Weights over a prompt's last states, `(..., window)`: half on the `user`'s, half on the very last."""
    last = torch.arange(user.shape[-1], 0, -1, device=user.device) <= TURN
    return (normalize(user.float(), p=1, dim=-1) + last / last.sum()) / 2


def _fit_asks(lab: Lab) -> Scaled:
    """A probe for whether a prompt asks for repetition. Each look-alike pair is put in one of the chats."""
    examples, template = shipped(__package__, "requests"), lab.vocabulary.template
    groups = [[(asking, 1.0), (other, 0.0)] for asking, other in examples["pairs"]]
    groups += [[(text, 0.0)] for text in examples["others"]]
    states, weights, sides = [], [], []
    for index, chat in enumerate(chats := examples["chats"]):
        before = [one for one in chat if one["role"] != "system" or (template and template.marks_system)]
        own = [example for group in groups[index :: len(chats)] for example in group]
        sides += [side for _, side in own]
        prompts = [[*before, {"role": "user", "content": text}] for text, _ in own]
        for read in lab.read([(prompt, "") for prompt in prompts], PROMPT_WINDOW):
            roles = torch.tensor(lab.vocabulary.roles(read.prompt)[-PROMPT_WINDOW:])
            weight = _request(roles == Role.USER)
            states.append(read.prompt_states.middle[weight > 0])
            weights.append(weight[None, weight > 0])
    return fit_scaled(states, weights, torch.tensor(sides))


def _counted_from(vocabulary: Vocabulary) -> Tensor:
    """For each token of digits, the one that holds the number before it, as on an odometer; else -1."""
    numbers = {piece: token for token, piece in enumerate(vocabulary.pieces) if piece.lstrip(" ").isdecimal()}
    before = torch.full((vocabulary.size,), -1)
    for piece, token in numbers.items():
        width = len(digits := piece.lstrip(" "))
        before[token] = numbers.get(f"{piece[:-width]}{(int(digits) - 1) % 10**width:0{width}}", -1)
    return before


def _opens_tag(vocabulary: Vocabulary) -> Tensor:
    """Which tokens begin a hashtag, a handle, or the bytes of an emoji or other symbol."""
    opens = vocabulary.matching(r"[#@][^\W\d]*\Z")
    for text in (space + chr(symbol) for symbol in SYMBOLS for space in ("", " ")):
        opens[[token for token in vocabulary.encode(text) if UNFINISHED in vocabulary.piece(token)][:1]] = 1
    return opens


class LoopState(NamedTuple):
    recent: Tensor  # (rows, window) the reply's tokens, newest first, then the end token
    runs: Tensor  # (rows, 3, window) by kind, the length of the match with the text 1, 2, ... tokens back
    in_text: Tensor  # 0 inside a tag or a symbol, else 1
    stale: Tensor  # as a share of the limit
    echo: Tensor  # likewise; 0 in a chat
    doubt: Tensor  # 1 - the top probability, at the last choice
    rate: Tensor  # 1 / this reply's limit
    echo_rate: Tensor


@dataclass(frozen=True, eq=False)
class Loop(BaseBasin[LoopState]):
    name = "loop"
    reads_middle = learns_from_rollouts = True
    warning = "the reply is heading into a loop"
    intervention = "lowered the tokens that would repeat earlier text"
    tip = "the reply is repeating itself"

    traits: Tensor  # (vocabulary, 7) as `absorb` names them
    lengths: Tensor  # (vocabulary, 3, 1) what a token adds to each kind of match: 1, its bytes, the same
    counted_from: Tensor  # (vocabulary, 3, 1) another token that it matches; only a KNOWN match has one
    bars: Tensor  # (3, window) the length from which each kind of match counts
    # (vocabulary, 3) whether a token opens a line or a common word, and so is no part of a name, number, code
    # or URL; whether it could open a sentence; and whether it ends one
    coolable: Tensor
    end: Tensor  # ()
    asks: Scaled | None = None  # None without a chat template
    settings: LoopSettings = LoopSettings()

    @classmethod
    def calibrate(cls, lab: Lab) -> Self:
        vocabulary, matching, settings = lab.vocabulary, lab.vocabulary.matching, cls.settings
        size = torch.tensor([len(one.replace(UNFINISHED, "?").encode()) for one in vocabulary.pieces]).float()
        letters, digits, tag = matching(rf"[^\W\d_]|{UNFINISHED}"), matching(r"\d"), _opens_tag(vocabulary)
        word, cost = matching(rf"\A [^\W\d_]|\A[{UNSPACED}]|\A\n+\Z"), size.clamp(max=settings.word)
        joins = matching(rf"\A([^\W\d]|{UNFINISHED})+\Z") & ~tag
        cycling, least_rate = cost.masked_fill(word, settings.word), (size > settings.bulk) / settings.limit
        traits = [cost, cycling, settings.doubt * word, least_rate, letters | digits, joins, ~(joins | tag)]
        lengths = torch.stack([torch.ones_like(size), size, size / (1 + digits)], 1)[..., None]
        counted_from = pad(_counted_from(vocabulary)[:, None], (KNOWN, 0), value=-1)
        lags = torch.arange(settings.window) + 2.0
        bars = torch.stack([lags, *(torch.full_like(lags, bar) for bar in (settings.repeat, settings.known))])
        common = word & ~matching(r"\A (http|www|[A-Z])")
        coolable = torch.stack([common, matching(r"\A ?[A-Z]"), matching(r"[.!?\n]")], 1)
        end, asks = torch.tensor([*vocabulary.ends, 0][0]), _fit_asks(lab) if vocabulary.template else None
        return cls(torch.stack(traits, 1), lengths, counted_from[..., None], bars, coolable, end, asks)

    def start(self, prompts: Prompts) -> LoopState:
        settings, zero, states = self.settings, prompts.zeros(), prompts.states.middle
        asked, (low, high) = zero, settings.asked
        if self.asks:
            user = (prompts.roles[:, -states.shape[1] :] == Role.USER) & prompts.counted
            reading = (self.asks(states).nan_to_num_() * _request(user)).sum(1)
            asked = ((reading - low) / (high - low)).clamp(0, 1) * prompts.chat
        recent, runs = self.end.repeat(len(zero), settings.window), prompts.zeros(3, settings.window)
        rates = settings.patience**-asked / settings.limit, ~prompts.chat / settings.limit
        return LoopState(recent, runs, zero + 1, zero, zero, zero, *rates)

    def absorb(self, state: LoopState, token: Tensor) -> LoopState:
        cost, cycling, unsure, least_rate, says, joins, opens_text = self.traits[token].unbind(1)
        recent = state.recent.unsqueeze(1)
        matches = (recent == token.view(-1, 1, 1)) | (recent == self.counted_from[token])
        runs = (state.runs + self.lengths[token]).mul_(matches)
        cycle, repeat, known = (runs >= self.bars).any(2).unbind(1)
        in_text = opens_text.addcmul(joins, state.in_text)
        echoed = (state.doubt + self.settings.least_doubt).mul_(unsure * repeat).addcmul_(cycling, cycle)
        added = echoed.where(repeat, echoed + cost).mul_(state.rate.maximum(least_rate))
        added.masked_fill_(says * in_text > known, -self.settings.news / self.settings.limit)
        stale = added.add_(state.stale).clamp_(0, 2)  # capped, so that a reply which recovers reads so
        echo = echoed.mul_(state.echo_rate).add_(state.echo, alpha=self.settings.echo_memory)
        recent = torch.cat([token.unsqueeze(1), state.recent[:, :-1]], 1)
        return LoopState(recent, runs, in_text, stale, echo, *state[-3:])

    def depth(self, state: LoopState) -> Tensor:
        return saturating(state.stale.maximum(state.echo))

    def read(self, state: LoopState, view: View) -> tuple[LoopState, Reading]:
        rival = view.probs.gather(1, state.recent).mul_(state.runs[:, REPEAT] > 0).amax(1)
        cold = (1 - view.choosing.temperature).relu_() * (state.echo_rate > 0)  # such plain text loops most
        alert = state.echo * view.choosing.strength >= self.settings.echo_limit
        suspect = (state.stale >= self.settings.suspect) * self.settings.window
        reading = Reading((state.stale, state.echo, rival, cold), rival, alert, suspect=suspect)
        return state._replace(doubt=1 - view.top), reading

    def advise(self, state: LoopState, view: View) -> list[Cooling]:
        common, opens, ends = self.coolable[state.recent].unbind(2)
        runs, reopens = state.runs[:, REPEAT], opens & ends[:, :1]
        allowed = common | reopens | (state.runs[:, CYCLE] >= self.bars[CYCLE])
        alert = state.echo * view.choosing.strength >= self.settings.echo_limit
        penalty = self.settings.penalty * runs + self.settings.reopening * (reopens & (runs > 0))
        return [Cooling(state.recent, penalty * (allowed & alert[:, None]))]

    def judge(self, trail: Trail, threshold: float) -> Tip | None:
        """A stale reply is ended, once its word or number is whole. One that only echoes may be rewound."""
        stale, echo = trail.evidence[-1, :2]
        if trail.depths[-1] < threshold or (stale > echo and trail.word_start(trail.step) < trail.step):
            return None
        tip = trail.tip(final=bool(stale > echo))
        fresh = int(np.flatnonzero(trail.evidence[:, 0] <= 0)[-1])  # where it last had nothing stale
        return tip._replace(onset=trail.word_start(fresh)) if tip.final else tip

    def forecasting(self, spins: SpinSpace) -> Self:
        """No n*: when a loop will begin is forecast no better than by chance, so its drift is set to none."""
        drift = torch.zeros_like(spins.drift_weights).index_fill(0, torch.tensor(0), NO_DRIFT)
        return replace(self, spins=replace(spins, drift_weights=drift))

    def outcome(self, tokens: Tensor, depth: Tensor, evidence: Tensor) -> Outcome:
        """The onset of a loop is the first token of its first repeated 4-gram."""
        grams = pad(tokens, (0, 3), value=-1).unfold(1, 4, 1)
        onset = (grams[:, :, None] == grams[:, None]).all(-1).tril(-1).any(-1)
        return Outcome((depth >= TIPPED).float(), onset & (depth >= TIPPED).any(1, keepdim=True))
