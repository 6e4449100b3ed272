"""`Replies`: the batch that every engine drives."""

from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from time import perf_counter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tipguard.basins.tips import Figures
from tipguard.control.actions import REJECTION, Judge
from tipguard.control.batch import Batch, batch_of, prompts_of
from tipguard.control.policy import Rule
from tipguard.control.records import ACTED, BLOCKED, COLUMNS, CONTEXT, DEPTH, REVIEW, WITHHOLD, Step
from tipguard.control.reply import Held, Reply
from tipguard.control.reports import Reporter
from tipguard.control.rows import Rows, gather
from tipguard.control.step import Controller, Seen, force
from tipguard.errors import TipGuardError
from tipguard.model.sampling import Sampling
from tipguard.model.vocabulary import Vocabulary
from tipguard.monitor.report import Action, Event, Report


class Replies:
    """Guards any replies of one model under one policy. They may come, go, fork and rewind at any step.

    An engine calls `open` for each reply, and `step` before each choice.
    To end a reply, it stops passing it, and asks for `reports`. Use it from one thread at a time.

    Args:
        rules: with their basins on the device of the scores.
        strength: how early basins steer; above 0.
        ends: the tokens on which the engine ends a reply, if they are not the vocabulary's.
    """

    def __init__(
        self, rules: Sequence[Rule], vocabulary: Vocabulary, strength: float = 1.0, ends: Sequence[int] = ()
    ) -> None:
        self.rules, self.vocabulary, self._strength = rules, vocabulary, strength
        self.judge, self.reporter = (
            Judge(rules, vocabulary, ends or vocabulary.ends),
            Reporter(rules, vocabulary),
        )
        self.suspects: list[Reply] = []  # those that may have tipped at the last step
        self._thresholds = np.array([rule.threshold for rule in rules], np.float32)
        self._withholds = np.array([rule.action in ("rewrite", "block") for rule in rules])
        self._controller: Controller | None = None
        self._batch: Batch | None = None  # the last step's, with the rows that it left
        self._rows: Rows
        self._ends: Tensor

    def open(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        window: Tensor | None = None,
        reach: int | None = 0,
        held: Held | None = None,
        system: str | None = None,
    ) -> Reply:
        """A new reply.

        Args:
            window: the states of the prompt's last positions, unless the reply is to `read` them later.
            reach: the most steps that it may rewind; `None` for any number.
            held: for a reply whose newest tokens wait for the reader. The engine then calls `settle`.
            system: the prompt's system message, if that is known.
        """
        reply = Reply(prompt, sampling, deque(maxlen=None if reach is None else reach + 1), system, held)
        if window is not None:
            reply.read(window, len(prompt) - len(window))
        return reply

    def fork(self, reply: Reply) -> Reply:
        """A second reply that has gone the same way so far."""
        return replace(reply, history=reply.history.copy())

    def rewind(self, reply: Reply, position: int) -> None:
        """Go back, so that the next step chooses the token at `position` again."""
        while reply.steps > position and reply.last is not None:
            reply.taken = reply.last.token if reply.last.before else None
            reply.last, reply.steps, self._batch = reply.last.before, reply.steps - 1, None
            if reply.history:
                reply.history.pop()
        if reply.ending and reply.ending.tokens and reply.ending.position >= position:
            reply.ending = None

    def cut(self, reply: Reply, length: int) -> None:
        """Drop the tokens from `length` on, from a reply that is over."""
        if length < reply.length:
            self.rewind(reply, length + 1)
            reply.taken = None

    def restart(self, reply: Reply, position: int) -> None:
        """Let a held reply that was ended go on from `position`, as if its basins had read none of it."""
        assert reply.held and reply.ending and reply.start
        reply.held.rewrites.append(Action("rewrite", reply.ending.basin, position))
        self.rewind(reply, position)
        reply.history.clear()
        reply.history.append(reply.start)
        reply.ending = self._batch = None

    def _regroup(self, replies: Sequence[Reply], tokens: Tensor, states: Tensor) -> tuple[Batch, Rows]:
        """The batch of rows that have changed, each having taken in its last token."""
        if self._controller is None:
            self._controller = Controller(self.rules, states)
            self._ends = torch.tensor(self.judge.ends, dtype=torch.long, device=states.device)
        if any(reply.steps and not reply.history for reply in replies):
            raise TipGuardError("The engine went further back in a reply than the guard can follow.")
        if new := [reply for reply in replies if not reply.history]:
            started = self._controller.start(prompts_of(new, self.vocabulary, states.device))
            for row, reply in enumerate(new):
                reply.history.append((started, row))
                reply.start, reply.window = (started, row), None
        batch = batch_of(replies, self.rules, self._strength, states.device)
        places = [reply.history[-1] for reply in replies]
        if moving := [row for row, reply in enumerate(replies) if reply.steps]:
            before = gather([places[row] for row in moving])
            after = self._controller.advance(before, batch.running, tokens[moving], states[moving])
            for index, row in enumerate(moving):
                places[row] = after, index
        return batch, gather(places)

    def step(
        self, replies: list[Reply], tokens: Tensor, states: Tensor, scores: Tensor, live: Tensor | None = None
    ) -> Tensor:
        """Guard one choice. If it raises, no reply has moved on.

        Args:
            replies: one for each row.
            tokens, states: each row's last token, `(rows,)`, and its states, `(rows, layers, size)`.
            scores: `(rows, vocabulary)` logits or log-probabilities. They are never changed in place.
            live: which rows are still generating, if some are not.

        Returns:
            The scores to choose from: the same tensor if nothing acted.
        """
        began, batch, self._batch, device = perf_counter(), self._batch, None, scores.device.type
        known = batch is not None and batch.replies == replies and batch.expires > 0
        if not known:
            scores = _less_rejected(replies, scores)
        plain = scores.detach().float()
        probs = plain.softmax(1)  # made out here, since it becomes the steered scores, which others may edit
        exact = torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()
        with torch.inference_mode(), exact:
            if batch and known and self._controller:
                rows = self._controller.advance(self._rows, batch.running, tokens, states)
            else:
                batch, rows = self._regroup(replies, tokens, states)
            assert self._controller is not None
            seen = self._controller.read(rows, batch.running, probs, batch.choosing)
            table = self._fetch(seen, batch, probs, tokens, live)
            readings = table[:, len(self.rules) * CONTEXT : -3].reshape(len(replies), -1, COLUMNS)
            readings[~batch.possible] = 0
            read, alive, may_end = table[:, -3:].T
            acts = batch.acts & (alive > 0)[:, None]
            if ending := [row for row, reply in enumerate(replies) if reply.ending and reply.ending.tokens]:
                acts[ending] = False
            alerts, readings[..., ACTED], steered = (readings[..., ACTED] > 0) & acts, 0, plain
            if alerts.any():
                steered, readings[..., ACTED] = self._controller.steer(seen, alerts, plain)
            suspect = (readings[..., DEPTH] >= self._thresholds) | readings[..., [WITHHOLD, REVIEW]].any(-1)
            suspect |= (may_end > 0)[:, None] & self._withholds
            self.suspects = []
            for row in (suspect & acts).any(1).nonzero()[0].tolist():
                if self._blocks(replies[row], table[row], readings[row], plain[row], bool(may_end[row])):
                    ending.append(row)
            if ending:
                steered = probs.copy_(plain) if steered is plain else steered
                _write_endings(steered, {row: replies[row] for row in ending})
        seconds = (perf_counter() - began) / len(replies)
        for row, (reply, token, goes_on) in enumerate(
            zip(replies, read.tolist(), alive.tolist(), strict=True)
        ):
            if goes_on:
                reply.last, reply.taken = Step(reply.last, int(token), table[row, :-3].tobytes()), None
                reply.steps, reply.seconds = reply.steps + 1, reply.seconds + seconds
                reply.history.append((seen.rows, row))
            elif reply.taken is None:
                reply.taken = int(token)
        self._batch, self._rows = Batch(*batch[:-1], batch.expires - 1), seen.rows
        return scores if steered is plain else steered.to(scores.dtype)

    def _fetch(self, seen: Seen, batch: Batch, probs: Tensor, tokens: Tensor, live: Tensor | None) -> Figures:
        """Each row's record; then its token, whether it is live, and whether it may end here.

        Unless a basin is on alert, this is the step's only wait for the device.
        """
        may_end = zero = torch.zeros_like(batch.choosing.reach)
        if seen.views and len(self._ends) and self._withholds.any():
            may_end = probs[:, self._ends].amax(1) >= next(iter(seen.views.values())).reach
        figures = torch.stack([*seen.figures, tokens, zero + 1 if live is None else live, may_end], 1)
        return torch.cat([seen.rows.context.flatten(1), figures], 1).cpu().numpy()

    def _blocks(self, reply: Reply, row: Figures, readings: Figures, scores: Tensor, may_end: bool) -> bool:
        """Judge a reply that cannot be taken back, by the step that is being made."""
        if reply.held is not None:
            return False
        self.suspects.append(reply)
        step = Step(reply.last, int(row[-3]), row[:-3].tobytes())
        if (found := self.judge.block(reply, step, int(scores.argmax()), may_end)) is not None:
            index, reply.ending = found
            readings[index, ACTED] = BLOCKED
        return found is not None

    def settle(self, reply: Reply, ended: bool = False) -> int | None:
        """Judge a held reply, once its next token is `taken` or it has `ended`, and act on a tip.

        Returns:
            `None` if the reply stands. Otherwise the position from which its tokens were dropped. It is then
            to be written again from there, unless it has an `ending`.
        """
        if (position := self.judge.take_back(reply, ended)) is not None:
            if reply.ending:
                self.cut(reply, position)
            else:
                self.rewind(reply, position)
        return position

    def events(self, replies: Sequence[Reply]) -> list[Event]:
        """The events that the last step of each reply brought to light."""
        return self.reporter.latest(replies)

    def reports(self, replies: Sequence[Reply], lengths: Sequence[int] | None = None) -> list[Report]:
        """The report of each reply's first `lengths` tokens: by default, of one for each step."""
        lengths = [reply.steps for reply in replies] if lengths is None else lengths
        unread = [
            reply
            for reply, length in zip(replies, lengths, strict=True)
            if length == reply.steps and reply.taken is not None and reply.history
        ]
        after: dict[Reply, NDArray[np.float32]] = {}
        if unread and self._controller:
            with torch.inference_mode():
                rows = gather([reply.history[-1] for reply in unread])
                tokens = torch.tensor([reply.taken for reply in unread], device=rows.context.device)
                after.update(
                    zip(unread, self._controller.depths_after(rows, tokens).cpu().numpy(), strict=True)
                )
        return [
            self.reporter.report(reply, length, after.get(reply), row)
            for row, (reply, length) in enumerate(zip(replies, lengths, strict=True))
        ]


def _less_rejected(replies: Sequence[Reply], scores: Tensor) -> Tensor:
    """A reply that was just rewound may not begin again as it did before."""
    places = [
        (row, token)
        for row, reply in enumerate(replies)
        for token in (reply.held.rejected.get(reply.steps, ()) if reply.held else ())
    ]
    if places:
        scores = scores.clone()
        scores[tuple(map(list, zip(*places, strict=True)))] -= REJECTION
    return scores


def _write_endings(scores: Tensor, replies: dict[int, Reply]) -> None:
    """By row, force the next token of each reply's fallback. The end token repeats if it is not heeded."""
    tokens = [
        ending.tokens[min(reply.steps - ending.position, len(ending.tokens) - 1)]
        for reply in replies.values()
        if (ending := reply.ending)
    ]
    force(scores, *torch.tensor([list(replies), tokens], device=scores.device))
