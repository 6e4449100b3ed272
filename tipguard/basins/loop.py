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

from tipguard.basins.arrays import Array, operations_for
from tipguard.basins.base import TIPPED, BaseBasin, Cooling, Outcome, Reading, SpinSpace, View, saturating
from tipguard.basins.vocabulary import UNSPACED, Vocabulary, messages_after

WINDOW = 512  # tokens: the longest cycle that can be seen
REPEAT = 4  # tokens: a match this long is a repeat
SHORTEST_CYCLE_RUN = 8  # tokens: a shorter exact cycle is never held against a reply
CYCLE_ECHO = 1 / 128  # echo per token, for each token that an exact cycle has already run
BLANK_RUN, BLANK_ECHO = 3, 2.0  # the fourth line break in a row, and each after it, adds this echo
LEAST_DOUBT = 0.15  # echo per repeated word, however sure the model is
ECHO_MEMORY = 0.985  # share of the echo kept per token
ECHO_LIMIT = 1.8  # echo at which steering starts, when the model continues plain text
ANSWER_PATIENCE = 3.2  # times the limit in a chat answer, which restates and enumerates by nature
ASKED_PATIENCE = 140.0  # times the limit when the user's message asks for repetition
RUNAWAY_ECHO = 1.6  # times the limit at which pieces of words are cooled too, whole words having failed
TIP_ECHO = 2.2  # times the limit at which the reply has tipped
LONGEST_SENTENCE = 48  # tokens; in a chat answer, a longer one may be steered from within
HOLD = 128.0  # tokens for which steering goes on after the echo has fallen under the limit
MARKUP_MEMORY = 0.93  # share of the markup average kept per token
MARKUP_DISCOUNT = 10.0  # nats by which text made wholly of markup would discount the echo
CANDIDATES = 32  # the longest matches, whose next tokens are cooled
RELATIVES = 4  # spellings of one word that count as the same: cases and plurals
PENALTY = (0.0, 0.5, 2.5, 6.0, 10.0, 15.0, 20.0)  # nats, by the length of the match that a token extends

_ASKS_FOR_REPETITION = (
    r"(?i)^\s?(repe[at]\w*|repit\w*|répét\w*|wiederhol\w*|times|twice|thrice|copies|chorus|refrain|chant"
    r"|verbatim|veces|vezes|fois|volte|раза?)$|重复|重複|繰り返|遍|次|回"
)


def _relatives(vocabulary: Vocabulary) -> Tensor:
    """For each token, RELATIVES tokens that spell the same word, its family's first one first."""
    families = defaultdict(list)
    for token, piece in enumerate(vocabulary.pieces):
        is_word = piece.startswith(" ") and piece[1:].isalpha() and not piece[1:].isupper()
        if is_word:
            families[re.sub(r"(?<=\w{3})s$", "", piece.lower())].append(token)
    table = [[token] * RELATIVES for token in range(len(vocabulary.pieces))]
    for family in families.values():
        for token in family[:RELATIVES]:
            table[token] = (family * RELATIVES)[:RELATIVES]
    return torch.tensor(table)


class LoopState(NamedTuple):
    recent: Array  # (rows, WINDOW) the reply's tokens by family, newest first, then -1
    runs: Array  # (rows, WINDOW) how many of the last tokens equal those 1, 2, ... tokens before them
    answer: Array  # whether the reply is a turn in a chat
    sentence: Array  # tokens since a sentence or line last ended
    rate: Array  # 1 / this reply's limit
    echo: Array  # in units of the limit
    markup: Array  # the recent share of markup tokens, times -MARKUP_DISCOUNT
    doubt: Array  # 1 - the top probability, at the last choice
    hold: Array  # tokens of steering left


@dataclass(frozen=True, eq=False)
class Loop(BaseBasin[LoopState]):
    name = "loop"
    warning = "the reply is heading into a loop"
    intervention = "lowered the tokens that would repeat earlier text"
    tip = "the reply is repeating itself"

    prose: Array  # (vocabulary,) how much a repeat of the token counts
    markup: Array  # (vocabulary,) the token's addition to `LoopState.markup`
    blank: Array  # (vocabulary,) BLANK_ECHO for a line break, else 0
    cycles: Array  # (vocabulary,) CYCLE_ECHO; 0 for spaces, which indent code
    goes_on: Array  # (vocabulary,) false for a token that ends a sentence or line
    opens_word: Array  # (vocabulary,) safe to cool: a new word or line, so no part of a number, code or URL
    relatives: Array  # (vocabulary, RELATIVES)
    asks: Array  # (vocabulary,) in a user's message, the token asks for repetition
    turn_marker: Array  # the tokens that close a user's message
    cycle_run: Array  # (WINDOW,) the run at which each lag has become an exact cycle
    penalty: Array  # PENALTY

    @classmethod
    def build(cls, vocabulary: Vocabulary, spins: SpinSpace) -> Self:
        markup = vocabulary.matching(r"[|{}\[\]<>=*#_`+/:;\t]|  ")
        line_break = vocabulary.matching(r"^\s*\n\s*$")
        word = vocabulary.matching(r"[^\W\d_]")
        punctuation = vocabulary.matching(r"^\D+$") & ~markup
        return cls(
            spins,
            prose=torch.where(word, 1.0, 0.3 * punctuation).float(),
            markup=-MARKUP_DISCOUNT * (1 - MARKUP_MEMORY) * markup.float(),
            blank=BLANK_ECHO * line_break.float(),
            cycles=CYCLE_ECHO * ~vocabulary.matching(r"\A \Z"),
            goes_on=~vocabulary.matching(r"[.!?。！？][\"'”)*]*\Z|\n"),
            opens_word=line_break
            | vocabulary.matching(rf"^ (?!http|www|[A-Z]{{2,}}$)[^\W\d_]|^[{UNSPACED}]"),
            relatives=_relatives(vocabulary),
            asks=vocabulary.matching(_ASKS_FOR_REPETITION),
            turn_marker=vocabulary.turn_marker(),
            cycle_run=(2 * torch.arange(1, WINDOW + 1)).clamp(min=SHORTEST_CYCLE_RUN).int(),
            penalty=torch.tensor(PENALTY).float(),
        )

    def _patience(self, prompt: Tensor, messages: Tensor) -> Tensor:
        """How many times the usual echo each row may reach, given what its prompt is."""
        asked = (self.asks[prompt.clamp(0, len(self.asks) - 1)] & (messages == 1)).any(1)
        return torch.where(
            asked, ASKED_PATIENCE, torch.where(messages[:, 0] > 0, ANSWER_PATIENCE, 1.0)
        ).float()

    def start(self, prompt: Tensor) -> LoopState:
        rows = len(prompt)
        zero = self.prose.new_zeros(rows)
        recent, runs = prompt.new_full((rows, WINDOW), -1), prompt.new_zeros(rows, WINDOW, dtype=torch.int32)
        messages = messages_after(prompt, self.turn_marker)
        rate = 1 / (ECHO_LIMIT * self._patience(prompt, messages))
        return LoopState(recent, runs, messages[:, 0] > 0, zero, rate, zero, zero, zero, zero)

    def absorb(self, state: LoopState, token: Array) -> LoopState:
        xp, family = operations_for(token), self.relatives[token, :1]
        runs = (state.runs + 1) * (state.recent == family)
        markup = state.markup * MARKUP_MEMORY + self.markup[token]
        longest, echo = xp.largest(runs), state.echo * ECHO_MEMORY
        if xp.may_be_true(longest >= min(REPEAT, BLANK_RUN)):
            unsure = (longest >= REPEAT) * state.doubt * self.prose[token] * xp.exp(markup)
            cycle = xp.largest(runs * (runs >= self.cycle_run)) * self.cycles[token]
            blank = (runs.T[0] >= BLANK_RUN) * self.blank[token]
            echo = echo + (unsure + cycle + blank) * state.rate
        recent = xp.join([family, state.recent[..., :-1]])
        sentence = (state.sentence + 1) * self.goes_on[token]
        return LoopState(
            recent, runs, state.answer, sentence, state.rate, echo, markup, state.doubt, state.hold
        )

    def depth(self, state: LoopState) -> Array:
        return saturating(state.echo / TIP_ECHO)

    def read(self, state: LoopState, view: View) -> tuple[LoopState, Reading]:
        xp = operations_for(view.top)
        hold = xp.where(state.echo >= 1 / view.strength, HOLD, state.hold - 1)
        doubt = xp.at_least(1 - view.top, LEAST_DOUBT)
        lag = state.runs.argmax(-1)
        repeats = self.relatives[xp.at(state.recent, lag)]
        rival = xp.largest(xp.pick(view.probs, repeats)) * (xp.at(state.runs, lag) > 0)
        # A cold reply to plain text is the kind that loops.
        proneness = state.rate * max(0.0, 1 - view.sampling.effective_temperature)
        reading = Reading((state.echo**0.5, proneness, rival, doubt), rival, hold > 0)
        return LoopState(*state[:-2], doubt, hold), reading

    def advise(self, state: LoopState, view: View) -> Cooling:
        xp = operations_for(view.top)
        lags = xp.top(state.runs, CANDIDATES)
        runs, tokens = xp.pick(state.runs, lags), xp.pick(state.recent, lags)
        runaway = (state.echo >= RUNAWAY_ECHO)[:, None] & (self.prose[tokens] > 0)
        anywhere = self.opens_word[tokens] | runaway | (runs >= self.cycle_run[lags])
        # Turned aside in mid-sentence, an answer that repeats a fact would state a different one.
        between_sentences = self.opens_word[tokens] & (state.sentence == 0)[:, None]
        careful = state.answer & (state.sentence <= LONGEST_SENTENCE)
        allowed = xp.where(careful[:, None], between_sentences, anywhere) & (state.hold > 0)[:, None]
        penalty = self.penalty[xp.at_most(runs, len(PENALTY) - 1)] * allowed
        spellings = self.relatives[tokens].swapaxes(1, 2).reshape(len(tokens), -1)
        return Cooling(spellings, xp.join([penalty] * RELATIVES))

    def outcome(self, tokens: Tensor, depth: Tensor, evidence: Tensor) -> Outcome:
        """The onset of a loop is the first token of its first repeat."""
        onset = torch.zeros_like(tokens, dtype=torch.bool)
        if tokens.shape[1] >= REPEAT:
            grams = tokens.unfold(1, REPEAT, 1)
            onset[:, : grams.shape[1]] = (grams[:, :, None] == grams[:, None]).all(-1).tril(-1).any(-1)
        return Outcome((depth >= TIPPED).float(), onset & (depth >= TIPPED).any(1, keepdim=True))
