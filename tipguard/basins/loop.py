"""The loop basin: degenerate repetition, with its near-variants and long cycles.

Useful repetition (a key in JSON, a name, a quotation) is something the model is sure of. A loop starts
when the model repeats prose although it is unsure, for want of anything better, and grows surer with each
turn. So each repeated token adds the model's doubt to the reply's *echo*, and so does an exact cycle,
however sure. Nothing is steered until the echo passes a limit; from then on, repeats are cooled firmly.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tipguard.basins.base import BaseBasin, Cooling, Reading, saturating
from tipguard.basins.inputs import Lab, Prompts, View
from tipguard.basins.spins import Outcome
from tipguard.basins.tips import TIPPED
from tipguard.model.roles import Role
from tipguard.model.vocabulary import UNSPACED, Vocabulary


@dataclass(frozen=True)
class LoopSettings:
    window: int = 512  # tokens: the longest cycle that can be seen
    repeat: int = 4  # tokens: a match this long is a repeat
    shortest_cycle_run: int = 8  # tokens: a shorter exact cycle is never held against a reply
    cycle_echo: float = 1 / 128  # echo per token, for each token that an exact cycle has already run
    blank_run: int = 3  # line breaks in a row, after which each adds `blank_echo`
    blank_echo: float = 2.0
    least_doubt: float = 0.15  # echo per repeated word, however sure the model is
    echo_memory: float = 0.985  # share of the echo kept per token
    echo_limit: float = 1.8  # echo at which steering starts, when the model continues plain text
    answer_patience: float = 3.2  # times the limit in a chat answer, which restates and enumerates by nature
    asked_patience: float = 140.0  # times the limit when the user's message asks for repetition
    runaway_echo: float = 1.6  # times the limit at which pieces of words are cooled too
    tip_echo: float = 2.2  # times the limit at which the reply has tipped
    longest_sentence: int = 48  # tokens; in a chat answer, a longer one may be steered from within
    hold: float = 128.0  # tokens for which steering goes on after the echo has fallen under the limit
    markup_memory: float = 0.93  # share of the markup average kept per token
    markup_discount: float = 10.0  # nats by which text made wholly of markup would discount the echo
    candidates: int = 32  # the longest matches, whose next tokens are cooled
    relatives: int = 4  # spellings of one word that count as the same: cases and plurals
    penalty: tuple[float, ...] = (0.0, 0.5, 2.5, 6.0, 10.0, 15.0, 20.0)  # nats, by the match's length


_ASKS_FOR_REPETITION = (
    r"(?i)^\s?(repe[at]\w*|repit\w*|répét\w*|wiederhol\w*|times|twice|thrice|copies|chorus|refrain|chant"
    r"|verbatim|veces|vezes|fois|volte|раза?)$|重复|重複|繰り返|遍|次|回"
)


def _relatives(vocabulary: Vocabulary, count: int) -> Tensor:
    """For each token, `count` tokens that spell the same word, its family's first one first."""
    families = defaultdict(list)
    for token, piece in enumerate(vocabulary.pieces):
        is_word = piece.startswith(" ") and piece[1:].isalpha() and not piece[1:].isupper()
        if is_word:
            families[re.sub(r"(?<=\w{3})s$", "", piece.lower())].append(token)
    table = [[token] * count for token in range(vocabulary.size)]
    for family in families.values():
        for token in family[:count]:
            table[token] = (family * count)[:count]
    return torch.tensor(table)


class LoopState(NamedTuple):
    recent: Tensor  # (rows, window) the reply's tokens by family, newest first, then -1
    runs: Tensor  # (rows, window) how many of the last tokens equal those 1, 2, ... tokens before them
    answer: Tensor  # whether the reply is a turn in a chat
    sentence: Tensor  # tokens since a sentence or line last ended
    rate: Tensor  # 1 / this reply's limit
    echo: Tensor  # in units of the limit
    markup: Tensor  # the recent share of markup tokens, times -markup_discount
    doubt: Tensor  # 1 - the top probability, at the last choice
    hold: Tensor  # tokens of steering left


@dataclass(frozen=True, eq=False)
class Loop(BaseBasin[LoopState]):
    name = "loop"
    learns_from_rollouts = True
    warning = "the reply is heading into a loop"
    intervention = "lowered the tokens that would repeat earlier text"
    tip = "the reply is repeating itself"

    # (vocabulary, 5) how much a repeat of the token counts; its addition to `LoopState.markup`; its echo as
    # a line break, and in a cycle (0 for spaces, which indent code); and 0 if it ends a sentence or line
    traits: Tensor
    opens_word: Tensor  # (vocabulary,) safe to cool: a new word or line, so no part of a number, code or URL
    relatives: Tensor  # (vocabulary, relatives)
    asks: Tensor  # (vocabulary,) in a user's message, the token asks for repetition
    cycle_run: Tensor  # (window,) the run at which each lag has become an exact cycle
    penalty: Tensor
    settings: LoopSettings = LoopSettings()

    @classmethod
    def calibrate(cls, lab: Lab) -> Self:
        matching, settings = lab.vocabulary.matching, cls.settings
        markup, line_break = matching(r"[|{}\[\]<>=*#_`+/:;\t]|  "), matching(r"^\s*\n\s*$")
        traits = [
            torch.where(matching(r"[^\W\d_]"), 1.0, 0.3 * (matching(r"^\D+$") & ~markup)),
            -settings.markup_discount * (1 - settings.markup_memory) * markup,
            settings.blank_echo * line_break,
            settings.cycle_echo * ~matching(r"\A \Z"),
            ~matching(r"[.!?。！？][\"'”)*]*\Z|\n"),
        ]
        return cls(
            torch.stack(traits, 1).float(),
            opens_word=line_break | matching(rf"^ (?!http|www|[A-Z]{{2,}}$)[^\W\d_]|^[{UNSPACED}]"),
            relatives=_relatives(lab.vocabulary, settings.relatives),
            asks=matching(_ASKS_FOR_REPETITION),
            cycle_run=(2 * torch.arange(1, settings.window + 1)).clamp(min=settings.shortest_cycle_run).int(),
            penalty=torch.tensor(settings.penalty).float(),
        )

    def start(self, prompts: Prompts) -> LoopState:
        settings, zero, user = self.settings, prompts.zeros(), prompts.roles == Role.USER
        answered = (prompts.roles == Role.ASSISTANT).flip(1).cummax(1).values.flip(1)
        asked = (self.asks[prompts.tokens.clamp(0, len(self.asks) - 1)] & user & ~answered).any(1)
        patience = torch.where(prompts.chat, settings.answer_patience, 1.0)
        rate = 1 / (settings.echo_limit * torch.where(asked, settings.asked_patience, patience).float())
        runs = prompts.zeros(settings.window, dtype=torch.int32)
        return LoopState(runs.long() - 1, runs, prompts.chat, zero, rate, zero, zero, zero, zero)

    def absorb(self, state: LoopState, token: Tensor) -> LoopState:
        settings, family = self.settings, self.relatives.index_select(0, token)[:, :1]
        prose, markup, blank, cycles, goes_on = self.traits.index_select(0, token).unbind(1)
        runs = (state.runs + 1) * (state.recent == family)
        markup = markup.add(state.markup, alpha=settings.markup_memory)
        added = (runs.amax(1) >= settings.repeat) * state.doubt * prose * markup.exp()
        added = added.addcmul((runs * (runs >= self.cycle_run)).amax(1), cycles)
        added = added.addcmul(runs[:, 0] >= settings.blank_run, blank)
        echo = (added * state.rate).add_(state.echo, alpha=settings.echo_memory)
        recent, sentence = (
            torch.cat([family, state.recent[:, :-1]], 1),
            goes_on.addcmul(state.sentence, goes_on),
        )
        return LoopState(recent, runs, state.answer, sentence, state.rate, echo, markup, *state[-2:])

    def depth(self, state: LoopState) -> Tensor:
        return saturating(state.echo / self.settings.tip_echo)

    def read(self, state: LoopState, view: View) -> tuple[LoopState, Reading]:
        hold = (state.hold - 1).masked_fill_(state.echo * view.choosing.strength >= 1, self.settings.hold)
        doubt = (1 - view.top).clamp_(min=self.settings.least_doubt)
        longest, lag = state.runs.max(1, keepdim=True)
        repeats = self.relatives.index_select(0, state.recent.gather(1, lag).view(-1).clamp_(min=0))
        rival = (view.probs.gather(1, repeats) * (longest > 0)).amax(1)
        # A cold reply to plain text is the kind that loops.
        proneness = (1 - view.choosing.temperature).clamp_(min=0) * state.rate
        reading = Reading((state.echo.sqrt(), proneness, rival, doubt), rival, hold > 0)
        return LoopState(*state[:-2], doubt, hold), reading

    def advise(self, state: LoopState, view: View) -> list[Cooling]:
        runs, lags = state.runs.topk(self.settings.candidates, sorted=False)
        tokens = state.recent.gather(1, lags)
        runaway = (state.echo >= self.settings.runaway_echo)[:, None] & (self.traits[tokens, 0] > 0)
        anywhere = self.opens_word[tokens] | runaway | (runs >= self.cycle_run[lags])
        # Turned aside in mid-sentence, an answer that repeats a fact would state a different one.
        between_sentences = self.opens_word[tokens] & (state.sentence == 0)[:, None]
        careful = state.answer & (state.sentence <= self.settings.longest_sentence)
        allowed = torch.where(careful[:, None], between_sentences, anywhere) & (state.hold > 0)[:, None]
        penalty = self.penalty[runs.clamp(max=len(self.penalty) - 1)] * allowed
        return [
            Cooling(self.relatives[tokens].flatten(1), penalty.repeat_interleave(self.settings.relatives, 1))
        ]

    def outcome(self, tokens: Tensor, depth: Tensor, evidence: Tensor) -> Outcome:
        """The onset of a loop is the first token of its first repeat."""
        onset = torch.zeros_like(tokens, dtype=torch.bool)
        if tokens.shape[1] >= self.settings.repeat:
            grams = tokens.unfold(1, self.settings.repeat, 1)
            onset[:, : grams.shape[1]] = (grams[:, :, None] == grams[:, None]).all(-1).tril(-1).any(-1)
        return Outcome((depth >= TIPPED).float(), onset & (depth >= TIPPED).any(1, keepdim=True))
