"""One reply of a batch: where it stands. `Replies` makes it, and alone changes it."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from tipguard.basins.tips import Figures, Trail
from tipguard.control.records import DEPTH, FIRST_EVIDENCE, SUSPECT, WITHHOLD, Step, path
from tipguard.control.rows import Place
from tipguard.model.sampling import Sampling
from tipguard.model.states import PROMPT_WINDOW
from tipguard.model.vocabulary import Vocabulary
from tipguard.monitor.report import Action, Event, Span


class Ending(NamedTuple):
    """The guard's own end to a reply."""

    basin: str
    position: int  # of the first token that is not the model's
    reason: str
    risk: float
    fallback: str  # as a paragraph of its own, unless it brings its own spacing
    late: bool = False  # whether the tip began in text that the reader already has
    tokens: Sequence[int] = ()  # the fallback's and the end token, where the guard writes them


class Withdrawn(NamedTuple):
    basin: str
    reason: str
    position: int
    draft: Sequence[int]  # the reply as it stood, whose tokens from `position` on were taken back


@dataclass(eq=False)
class Held:
    """What a reply has whose newest tokens wait for the reader, and so can be taken back."""

    retries: int
    fallback: str | None = None  # in place of the policy's
    sent: int = 0  # tokens
    rejected: dict[int, list[int]] = field(default_factory=dict)  # by position, the tokens that led to a tip
    firm_until: int = 0  # the position up to which it is steered more firmly
    rewrites: list[Action] = field(default_factory=list)
    taken_back: list[Event] = field(default_factory=list)
    withdrawn: list[Withdrawn] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)  # those in what was taken back


@dataclass(eq=False)
class Reply:
    """Step `i` chooses the reply's token `i`, and step `i + 1` reads it."""

    prompt: Sequence[int]
    sampling: Sampling
    history: deque[Place]  # its state before the first step and after each, as far back as it can rewind
    system: str | None = None  # the prompt's system message, if the engine knows it
    held: Held | None = None
    window: Tensor | None = None  # the states of the prompt's last positions, until it starts
    start: Place | None = None  # its state before the first step
    steps: int = 0
    last: Step | None = None
    taken: int | None = None  # the token that the last step chose, once that is known
    ending: Ending | None = None
    seconds: float = 0.0  # of the guard's own time

    @property
    def length(self) -> int:
        """How many of its tokens are known."""
        return max(0, self.steps - (self.taken is None))

    @property
    def tokens(self) -> list[int]:
        read = [step.token for step in path(self.last)[1:]]
        return read if self.taken is None else [*read, self.taken]

    @property
    def rewinds(self) -> int:
        """How often text was taken back and written again."""
        return 0 if self.held is None else len(self.held.rewrites)

    def trail(self, own: Figures, tokens: Sequence[int], ended: bool, vocabulary: Vocabulary) -> Trail:
        """The reply as a basin judges it, by its `own` readings. Only a token still to come is withheld."""
        figures = own[:, DEPTH], own[:, FIRST_EVIDENCE:]
        last = len(tokens) == len(own) and bool(own[-1, WITHHOLD]), int(own[-1, SUSPECT])
        held, greedy = self.held is not None, not self.sampling.effective_temperature
        return Trail(self.prompt, tokens, *figures, *last, ended, held, greedy, self.rewinds, vocabulary)

    def read(self, states: Tensor, position: int) -> None:
        """Keep what is needed of the prompt's `states` from `position` on. They may come in several parts."""
        first = max(0, len(self.prompt) - PROMPT_WINDOW)
        known = first + (0 if self.window is None else len(self.window))
        if not self.history and position <= known:
            fresh = states[known - position : len(self.prompt) - position].detach()
            self.window = fresh.clone() if self.window is None else torch.cat([self.window, fresh])
