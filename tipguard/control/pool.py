"""Guarding requests that come and go, each with its own sampling settings, as serving engines run them."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from tipguard.basins.arrays import Array
from tipguard.basins.base import AnyBasin
from tipguard.basins.sampling import Sampling
from tipguard.control.context import PROMPT_WINDOW
from tipguard.control.ledger import Ledger
from tipguard.control.memory import blank_like
from tipguard.control.reporting import build_reports
from tipguard.control.step import DEPTH, TOP, Controller, Rows
from tipguard.errors import TipGuardError
from tipguard.monitor.reply import Reply

REMEMBERED_SETTINGS = 256  # sampling settings whose later requests are still batched with the earlier ones

Item = TypeVar("Item")


class _Group(NamedTuple):
    """What the requests with the same sampling settings share."""

    controller: Controller
    ledger: Ledger


@dataclass(eq=False)
class Request:
    """One reply in the making. `Pool.request` makes it."""

    prompt: Sequence[int]
    group: _Group
    window: Tensor | None = None  # states from the prompt's last PROMPT_WINDOW positions, until it starts
    rows: Rows | None = None  # those of its last step, of which it is `row`
    row: int = 0
    moves_on: bool = True  # whether its next step follows a new token
    places: list[int] = field(default_factory=list)  # in the ledger, one for each step
    seconds: float = 0.0

    def read(self, states: Tensor, position: int) -> None:
        """Take note of the final-layer `states` of the prompt from `position` on, in one piece or several."""
        first = max(0, len(self.prompt) - PROMPT_WINDOW)
        known = first + (0 if self.window is None else len(self.window))
        if self.rows is None and position <= known:
            fresh = states[known - position : len(self.prompt) - position]
            self.window = fresh.clone() if self.window is None else torch.cat([self.window, fresh])

    def expect(self, position: int) -> None:
        """Say which token of the reply is chosen next. An engine may drop some, and choose them again."""
        if position == len(self.places):
            return
        if not 0 <= position < len(self.places):
            raise TipGuardError("The engine chose a token without the guard.")
        self.group.ledger.free(self.places[position:])
        del self.places[position:]
        self.moves_on = False


class Ending(NamedTuple):
    request: Request
    length: int  # tokens in the reply; an engine may have run a step beyond them
    token: int | None = None  # the last of them, if it is known


def _sorted_by(key: Callable[[Item], Hashable], items: Iterable[Item]) -> list[list[int]]:
    """The indices of the items, in one list for each key."""
    indices = defaultdict(list)
    for index, item in enumerate(items):
        indices[key(item)].append(index)
    return list(indices.values())


def _select(rows: Rows, wanted: list[int], device: torch.device) -> Rows:
    return rows.select(torch.tensor(wanted, device=device))


def _join(parts: Sequence[Array]) -> Array:
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else torch.cat(list(parts))


def _merge(parts: list[tuple[list[int], Rows]], device: torch.device) -> Rows:
    """One batch, from `parts` that each say where their rows go."""
    if len(parts) == 1:
        return parts[0][1]
    by_basin = zip(*(rows.batched().states for _, rows in parts), strict=True)
    states = tuple(basin[0]._make(map(_join, zip(*basin, strict=True))) for basin in by_basin)
    order = np.argsort([index for indices, _ in parts for index in indices]).tolist()
    return _select(Rows(_join([rows.context for _, rows in parts]), states), order, device)


def _start(requests: list[Request], like: Tensor) -> Rows:
    width = max(len(request.prompt) for request in requests)
    prompt = np.full((len(requests), width), -1)
    states = like.new_zeros(len(requests), min(width, PROMPT_WINDOW), like.shape[-1])
    for row, request in enumerate(requests):
        length = min(len(request.prompt), PROMPT_WINDOW)
        if request.window is None or len(request.window) < length:
            raise TipGuardError("The engine did not give the guard the states of the prompt's last tokens.")
        prompt[row, -len(request.prompt) :], states[row, -length:] = request.prompt, request.window
    return requests[0].group.controller.start(torch.from_numpy(prompt).to(like.device), states)


def _rows(requests: list[Request], tokens: Tensor, states: Tensor) -> Rows:
    """The requests' rows, once they have taken in their last tokens."""
    controller, before, parts = requests[0].group.controller, requests[0].rows, []
    unchanged = all(
        one.rows is before and one.row == row and one.moves_on for row, one in enumerate(requests)
    )
    if before is not None and unchanged and len(requests) == len(before.context):
        return controller.advance(before, tokens, states)
    for indices in _sorted_by(lambda request: (id(request.rows), request.moves_on), requests):
        first = requests[indices[0]]
        if first.rows is None:
            rows = _start([requests[index] for index in indices], states)
        else:
            rows = _select(first.rows, [requests[index].row for index in indices], states.device)
            if first.moves_on:
                rows = controller.advance(rows, tokens[indices], states[indices])
        parts.append((indices, rows))
    return _merge(parts, states.device)


def _step(requests: list[Request], tokens: Tensor, states: Tensor, scores: Tensor) -> Tensor:
    """Guard requests of one group. If it raises, none of them has changed."""
    controller, ledger = requests[0].group
    rows, record, scores = controller.step(_rows(requests, tokens, states), scores)
    if not math.isfinite(record.context.sum() + record.readings[..., TOP].sum()):
        raise TipGuardError("The model's states or scores hold NaN. Check its weights and its precision.")
    for row, (request, place) in enumerate(zip(requests, ledger.write(record), strict=True)):
        request.window, request.rows, request.row, request.moves_on = None, rows, row, True
        request.places.append(place)
    return scores


def _charge(requests: Sequence[Request], began: float) -> None:
    share = (time.perf_counter() - began) / max(1, len(requests))
    for request in requests:
        request.seconds += share


class Pool:
    """Steps any set of requests together: one control step for each of the sampling settings among them.

    An engine makes a `request`, lets it `read` the prompt, calls `step` before each choice, then `finish`.
    """

    def __init__(self, basins: Sequence[AnyBasin], strength: float, model: str) -> None:
        self.names, self._model = [basin.name for basin in basins], model
        self._device = basins[0].spins.axis.device
        self._group = lru_cache(REMEMBERED_SETTINGS)(
            lambda sampling: _Group(Controller(basins, sampling, strength), Ledger())
        )

    def request(self, prompt: Sequence[int], sampling: Sampling) -> Request:
        greedy = not sampling.effective_temperature
        return Request(prompt, self._group(Sampling(do_sample=False) if greedy else sampling))

    def step(
        self, requests: Sequence[Request | None], tokens: Tensor, states: Tensor, scores: Tensor
    ) -> tuple[Tensor, dict[int, Exception]]:
        """Guard one choice.

        Args:
            requests: one for each row, or `None` where the engine will discard its choice.
            tokens, states: each row's last token, `(rows,)`, and its final-layer state, `(rows, size)`.
            scores: `(rows, vocabulary)` float32 logits, which may be changed in place.

        Returns:
            The scores to choose from, and by row, why a request could not be guarded and so must end.
        """
        began, faults = time.perf_counter(), {}
        pending = _sorted_by(lambda request: request and id(request.group), requests)
        while pending:
            rows = pending.pop()
            if not (batch := [request for row in rows if (request := requests[row])]):
                continue
            try:
                if len(rows) == len(requests):
                    scores = _step(batch, tokens, states, scores)
                    continue
                index = torch.tensor(rows, device=scores.device)
                plain = torch.index_select(scores, 0, index, out=blank_like(scores[: len(rows)]))
                if (guarded := _step(batch, tokens[index], states[index], plain)) is not plain:
                    scores.index_copy_(0, index, guarded)
            except Exception as error:
                if len(rows) == 1:
                    faults[rows[0]] = error
                else:  # halves, until the requests at fault stand alone
                    pending += rows[::2], rows[1::2]
        _charge([request for request in requests if request], began)
        return scores, faults

    def finish(self, endings: Sequence[Ending]) -> list[Reply | None]:
        """Forget the requests, and give each one's reply: `None` if it has no guarded token."""
        replies: list[Reply | None] = [None] * len(endings)
        for indices in _sorted_by(lambda ending: id(ending.request.group), endings):
            if told := [at for at in indices if endings[at].length and endings[at].request.places]:
                for index, reply in zip(told, self._replies([endings[at] for at in told]), strict=True):
                    replies[index] = reply
        for request, _, _ in endings:
            request.group.ledger.free(request.places)
            request.places, request.rows = [], None
        return replies

    def _replies(self, endings: list[Ending]) -> list[Reply]:
        began, requests = time.perf_counter(), [ending.request for ending in endings]
        controller, ledger = requests[0].group
        trace = ledger.trace([request.places for request in requests])
        before = trace.readings[..., DEPTH]
        after = torch.cat([before[:, 1:], before[:, -1:]], 1)
        # No step has seen the last token, unless the engine ran one too many.
        unseen = [
            (row, request, token)
            for row, (request, length, token) in enumerate(endings)
            if token is not None and length == len(request.places)
        ]
        for indices in _sorted_by(lambda each: id(each[1].rows), unseen):
            rows, ended, tokens = map(list, zip(*(unseen[index] for index in indices), strict=True))
            last = _select(ended[0].rows, [request.row for request in ended], self._device)
            depths = controller.depth_after(last, torch.tensor(tokens, device=self._device))
            for basin, depth in enumerate(depths):
                after[rows, [len(request.places) - 1 for request in ended], basin] = depth.cpu()
        lengths = [min(length, len(request.places)) for request, length, _ in endings]
        reports = build_reports(controller, trace, lengths, after)
        for report in reports:
            report.events[:] = [replace(event, row=0) for event in report.events]
        _charge(requests, began)
        return [
            Reply(report, one.seconds, self._model) for report, one in zip(reports, requests, strict=True)
        ]
