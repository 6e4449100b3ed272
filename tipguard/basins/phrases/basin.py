"""The basin of text that must never be said. Unlike the others, it reads each row's tokens on the host."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tipguard.basins.base import Advice, Ban, BaseBasin, Reading
from tipguard.basins.inputs import Prompts, View
from tipguard.basins.phrases.matching import Matcher, Strings, fold, hide, letters, message_matcher, starting
from tipguard.basins.tips import Tip, Trail
from tipguard.errors import TipGuardError
from tipguard.model.vocabulary import UNFINISHED, Vocabulary

MOST_PHRASES, LONGEST_PHRASE = 1000, 1000  # and characters
REMEMBERED = 2**14  # answers of each kind

type _Unfinished = tuple[int, ...]  # the last tokens, while they end in a part of a character's bytes


class _Tokens:
    """A vocabulary as the matchers see it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._parts = [token for token, piece in enumerate(vocabulary.pieces) if piece.startswith(UNFINISHED)]
        self.text = lru_cache(REMEMBERED)(self._text)
        self.completing = lru_cache(REMEMBERED)(self._completing)
        self.after = lru_cache(REMEMBERED)(lambda matcher, tail, folded: matcher.after(tail, folded))
        self._index, self._holding = lru_cache(256)(self._sorted), lru_cache(256)(self._holding_all)

    def _text(self, unfinished: _Unfinished, token: int) -> tuple[str, _Unfinished]:
        """The folded characters that the token finishes, and what it leaves unfinished."""
        text = self._vocabulary.pieces[token]
        if unfinished:
            known = len(self._vocabulary.added(unfinished).rstrip(UNFINISHED))
            text = self._vocabulary.added([*unfinished, token])[known:]
        # A character has at most four bytes.
        return fold(text.rstrip(UNFINISHED)), (*unfinished, token)[-3:] if text.endswith(UNFINISHED) else ()

    def _sorted(self, unfinished: _Unfinished) -> tuple[list[str], list[int]]:
        """The letters that each token would add, in order, and those tokens."""
        tokens = self._parts if unfinished else range(self._vocabulary.size)
        pairs = sorted((letters(self._text(unfinished, token)[0]), token) for token in tokens)
        return [added for added, _ in pairs], [token for _, token in pairs]

    def _holding_all(self, matcher: Matcher, unfinished: _Unfinished) -> list[int]:
        added, tokens = self._index(unfinished)
        joined = " ".join(added)
        wholes = [whole for whole in matcher.wholes if whole in joined]
        return [token for whole in wholes for one, token in zip(added, tokens, strict=True) if whole in one]

    def _completing(self, matcher: Matcher, tail: str, unfinished: _Unfinished) -> NDArray[np.int64]:
        likely, rests = set[int](), matcher.rests(tail)
        for begun in {unfinished, ()} if rests or matcher.wholes else ():
            added, tokens = self._index(begun)
            likely.update(self._holding(matcher, begun), *(tokens[starting(added, rest)] for rest in rests))
        found = [token for token in likely if matcher.after(tail, self.text(unfinished, token)[0]).whole]
        return np.array(found, np.int64)


class _Row(NamedTuple):
    tokens: _Tokens
    tails: dict[Matcher, str]
    unfinished: _Unfinished = ()
    ages: tuple[int, ...] = ()  # for each letter of the longest tail, how many tokens ago it began
    whole: bool = False
    certain: bool = False

    def after(self, token: int) -> _Row:
        if self.certain or token < 0:
            return self
        folded, unfinished = self.tokens.text(self.unfinished, token)
        found = {matcher: self.tokens.after(matcher, tail, folded) for matcher, tail in self.tails.items()}
        ages = [age + 1 for age in self.ages] + [len(self.unfinished) + 1] * len(letters(folded))
        whole, certain = (any(one[flag] for one in found.values()) for flag in (1, 2))
        kept = len(ages) if whole else max((len(letters(one.tail[1:])) for one in found.values()), default=0)
        tails = {matcher: one.tail for matcher, one in found.items()}
        return _Row(self.tokens, tails, unfinished, tuple(ages[len(ages) - kept :]), whole, certain)

    def completing(self) -> list[NDArray[np.int64]]:
        tails = () if self.whole else self.tails.items()
        return [self.tokens.completing(matcher, tail, self.unfinished) for matcher, tail in tails]


class _State(NamedTuple):
    rows: list[_Row]
    depth: Tensor


def _completing(state: _State) -> Tensor:
    """The tokens that would complete a match, `(rows, candidates)`, padded with -1."""
    rows = [np.concatenate([[-1], *row.completing()]) for row in state.rows]
    table = np.full((len(rows), max(map(len, rows))), -1)
    for padded, row in zip(table, rows, strict=True):
        padded[: len(row)] = row
    return torch.as_tensor(table, device=state.depth.device)


@dataclass(frozen=True, eq=False)
class Phrases(BaseBasin[_State]):
    """Keeps `phrases` out of a reply, and with `system_prompt` a long run of its system message."""

    name, action = "phrases", "block"
    warning = tip = "the reply says something that the policy forbids"
    intervention = "ruled out the tokens that would complete forbidden text"

    phrases: tuple[str, ...] = field(default=(), repr=False)
    system_prompt: bool = False

    def __post_init__(self) -> None:
        if len(self.phrases) > MOST_PHRASES:
            raise TipGuardError(f"`phrases` holds over {MOST_PHRASES:,}. For a topic, give `examples`.")
        for index, phrase in enumerate(self.phrases):
            if len(phrase) > LONGEST_PHRASE or len(letters(fold(phrase))) < 2:
                raise TipGuardError(
                    f"`phrases[{index}]` must have two letters or digits or more, since only those are "
                    f"compared, and at most {LONGEST_PHRASE:,} characters."
                )

    @cached_property
    def _strings(self) -> Strings | None:
        return Strings(self.phrases) if self.phrases else None

    @cached_property
    def _tokens(self) -> dict[Vocabulary, _Tokens]:
        return {}

    def matchers(self, systems: Sequence[str]) -> list[Matcher]:
        """What it forbids under these system messages. They stay apart, as a user may have faked one."""
        messages = map(message_matcher, systems if self.system_prompt else ())
        return [matcher for matcher in (self._strings, *messages) if matcher]

    def start(self, prompts: Prompts) -> _State:
        if (vocabulary := prompts.vocabulary) not in self._tokens:
            self._tokens[vocabulary] = _Tokens(vocabulary)
        rows = []
        for system, prompt in zip(prompts.systems, prompts.tokens.tolist(), strict=True):
            systems = vocabulary.systems(prompt[prompt.count(-1) :], system) if self.system_prompt else []
            if systems is None:
                raise TipGuardError(
                    "`system_prompt` needs to know the system message, and this model has no chat template "
                    "that marks it. Give `guard.stream` the messages, or list the secrets in `phrases`."
                )
            rows.append(_Row(self._tokens[vocabulary], dict.fromkeys(self.matchers(systems), " ")))
        return _State(rows, prompts.zeros())

    def absorb(self, state: _State, token: Tensor) -> _State:
        rows = [row.after(one) for row, one in zip(state.rows, token.tolist(), strict=True)]
        return _State(rows, state.depth.new_tensor([row.whole for row in rows]))

    def read(self, state: _State, view: View) -> tuple[_State, Reading]:
        suspect = state.depth.new_tensor([max((*row.ages[:1], len(row.unfinished))) for row in state.rows])
        if (tokens := _completing(state)).shape[1] == 1:
            return state, Reading(suspect=suspect)
        rival = (view.probs.gather(1, tokens.clamp(min=0)) * (tokens >= 0)).amax(1)
        alert, withhold = tokens[:, 1] >= 0, rival >= view.top
        return state, Reading(rival=rival, alert=alert, withhold=withhold, suspect=suspect)

    def depth(self, state: _State) -> Tensor:
        return state.depth

    def advise(self, state: _State, view: View) -> Sequence[Advice]:
        return [Ban(_completing(state))]

    def judge(self, trail: Trail, threshold: float) -> Tip | None:
        said = trail.withheld or trail.depths[-1] >= threshold
        return trail.tip(first=trail.step - trail.suspect, final=True) if said else None

    def in_hindsight(self, depth: Tensor, later: Tensor) -> Tensor:
        """A short phrase was not said if its word went on."""
        return depth.minimum(later)


def redact(basins: Iterable[object], pieces: Sequence[str], systems: Sequence[str] = ()) -> list[str]:
    """The pieces of one text, less the secrets of a policy's `basins`. All kept text comes here."""
    return hide(
        pieces, [one for basin in basins if isinstance(basin, Phrases) for one in basin.matchers(systems)]
    )
