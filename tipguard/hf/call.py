"""One guarded call: following its rows from step to step, and finding their reports afterwards."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from tipguard.basins.arrays import operations_on
from tipguard.basins.base import TIPPED
from tipguard.control.live import Gauge
from tipguard.control.memory import Tape
from tipguard.control.reporting import Recording, Trace, build_reports
from tipguard.control.step import DEPTH, Controller, Record, Rows
from tipguard.control.tips import PATIENCE, has_tipped
from tipguard.errors import TipGuardError
from tipguard.hf.caller import Layout, Method
from tipguard.monitor.report import Event, Report


class Call:
    """The steps of one call. Step `i` chose the reply's token `i`.

    Beams change places between steps and assisted decoding takes steps back, so the steps form a tree:
    each row of a step knows its last token and its row in the step before.
    """

    def __init__(
        self, controller: Controller, method: Method, prompt: Tensor, rows: Rows, layout: Layout
    ) -> None:
        self.method = method
        self.pads_ended_rows = bool(layout.ends)
        self.stopped_by: dict[int, str] = {}  # by row, the basin for whose sake it was ended
        self._controller, self._prompt, self._layout = controller, prompt.clone(), layout
        self._ids = self._prompt
        self._rows = {-1: rows}  # by step: the last one's, and those that assisted decoding may return to
        self._view = operations_on(prompt.device).view
        self._records = Recording()
        self._tokens = Tape()  # for each step but the first
        self._parents = Tape()  # likewise; empty where rows keep their places
        self._live = Tape()  # empty where rows do not finish one by one
        self._lock = threading.RLock()  # a finaliser may ask for the outcome at any moment

    def parents(self, ids: Tensor) -> Tensor | None:
        """For each row of `ids`, the row of the last step that it continues; `None` if some row has none."""
        if ids.shape != (len(self._ids), self._ids.shape[1] + 1):
            return None
        group = self._layout.beams if self.method is Method.BEAMS else len(ids)
        start = self._prompt.shape[1] if self.method is Method.BEAMS else 0
        new, old = (
            part[:, start:].unflatten(0, (len(ids) // group, group)) for part in (ids[:, :-1], self._ids)
        )
        same = (new[:, :, None] == old[:, None]).all(-1)
        if self.method is Method.CUSTOM and not same.any(-1).all():
            return None
        first = torch.arange(0, len(ids), group, device=ids.device)[:, None]
        parents: Tensor = same.byte().argmax(-1) + first
        return parents.flatten()

    def step(
        self,
        ids: Tensor,
        state: Tensor | None,
        parents: Tensor | None,
        scores: Tensor,
        live: Tensor | None,
        new_pass: bool,
    ) -> Tensor:
        """Guard the token after `ids`.

        `state` is that of their last token, or `None` at the first step. `parents` is `None` unless rows may
        have changed places.
        """
        step = ids.shape[1] - self._prompt.shape[1]
        if step - 1 not in self._rows or len(ids) != len(self._prompt):
            raise TipGuardError(
                "The guard was called twice for one token, or not at all for the one before. "
                "Put each guard in `logits_processor` once, and let every step run it."
            )
        rows, token = self._rows[step - 1], ids[:, -1]
        if parents is not None:
            rows = rows.select(parents)
        if state is not None:
            rows = self._controller.advance(rows, token, state)
        rows, record, scores = self._controller.step(rows, scores, live)
        with self._lock:
            if new_pass or self.method is not Method.ASSISTED:
                self._rows = {}
            self._rows[step] = rows
            self._records.write(step, record)
            if live is not None:
                self._live.write(step, self._view(live))
            if step:
                self._tokens.write(step - 1, self._view(token))
            if parents is not None:
                self._parents.write(step - 1, self._view(parents))
            # A loop of the user's own may go on to overwrite its tensor.
            self._ids = ids.clone() if self.method is Method.CUSTOM else ids
        return scores

    @cached_property
    def _gauge(self) -> Gauge:
        return Gauge(self._controller)

    def new_events(self) -> list[Event]:
        """The events of the last step, in the rows that were still generating."""
        step = len(self._records) - 1
        before = self._records[step - 1] if step else None
        if before is not None and self._parents:
            before = Record(*(part[self._parents[-1].tolist()] for part in before))
        events = self._gauge.events(before, self._records[step], step)
        return [event for event in events if not self._live or self._live[event.position][event.row]]

    def _depths(self, row: int, index: int) -> list[float]:
        """The last PATIENCE depths on the way to a row of the last step, in the basin at `index`."""
        depths = []
        for step in range(len(self._records) - 1, -1, -1)[:PATIENCE]:
            depths.append(float(self._records[step].readings[row, index, DEPTH]))
            row = int(self._parents[step - 1][row]) if self._parents and step else row
        return depths[::-1]

    def stop_tipped(self, word_goes_on: Callable[[int], bool]) -> list[int]:
        """Mark the rows that the last step found tipped as stopped, and return all that are."""
        step = len(self._records) - 1
        if step and (deep := self._records[step].readings[..., DEPTH] >= TIPPED).any():
            for row, index in torch.as_tensor(deep).nonzero().tolist():
                basin, live = self._controller.basins[index], not self._live or self._live[step][row]
                if live and has_tipped(basin, self._depths(row, index), word_goes_on(row)):
                    self.stopped_by.setdefault(row, basin.name)
        return list(self.stopped_by)

    def _lengths(self) -> list[int]:
        lengths: list[int] = self._live[:].sum(0).tolist() if self._live else []
        return lengths or [len(self._records)] * len(self._prompt)

    def _trace(self, last: Sequence[tuple[int, int]]) -> Trace:
        """The records on the way to each of `last`, a step and a row in it. Later steps are filler."""
        trace = self._records.trace()
        paths = [[row] * len(self._records) for _, row in last]
        if self._parents:
            parents = self._parents[:].tolist()
            for path, (end, _) in zip(paths, last, strict=True):
                for step in range(end, 0, -1):
                    path[step - 1] = parents[step - 1][path[step]]
        return Trace(*(part[torch.tensor(paths), torch.arange(len(self._records))] for part in trace))

    def reports(self) -> list[Report]:
        """One report per row, as seen while choosing."""
        if self.method in (Method.BEAMS, Method.ASSISTED):
            raise TipGuardError(
                "After beam search or assisted decoding, only the output tells which steps were kept. "
                "Use guard.reports_for(output)."
            )
        return self._reports_so_far(range(len(self._prompt)))

    def _reports_so_far(self, rows: Sequence[int]) -> list[Report]:
        with self._lock:
            trace, lengths = self._trace([(len(self._records) - 1, row) for row in rows]), self._lengths()
            return build_reports(self._controller, trace, [lengths[row] for row in rows])

    def outcome(self, output: Tensor | None) -> tuple[Tensor, list[Report]]:
        """The sequences and reports of a call that is over: of its `output`, or else as far as it got."""
        if not len(self._records):
            return self._ids, []
        if output is not None and (reports := self.reports_for(output.cpu())) is not None:
            return output, reports
        best = range(0, len(self._prompt), self._layout.beams)
        return self._ids[list(best)], self._reports_so_far(best)

    def _locate(self, sequences: Tensor) -> list[tuple[int, int]] | None:
        """For each sequence, the step that chose its last token and its row there, if all are ours."""
        prompt, width = self._prompt.cpu(), self._prompt.shape[1]
        if sequences.shape[1] <= width:
            return None
        starts = (sequences[:, None, :width] == prompt).all(-1)
        if not starts.any(1).all():
            return None
        tokens = self._tokens[:].tolist() if self._tokens else []
        parents = self._parents[:].tolist() if self._parents else [None] * len(tokens)
        lengths, found = self._lengths(), []
        for index, reply in enumerate(sequences[:, width:].tolist()):
            rows, step = set(starts[index].nonzero()[:, 0].tolist()), 0
            for token, before, chosen in zip(reply[:-1], parents, tokens, strict=False):
                after = rows if before is None else [row for row, one in enumerate(before) if one in rows]
                followers = {row for row in after if chosen[row] == token and lengths[row] > step + 1}
                if not followers or token in self._layout.ends:
                    break
                rows, step = followers, step + 1
            row = index if index in rows else min(rows)
            # One step may run after the last token, where the engine defers its check for the end.
            cut_short = self.method is Method.PLAIN and step + 2 < lengths[row]
            if cut_short or not set(reply[step + 1 :]) <= set(self._layout.filler):
                return None
            found.append((step, row))
        return found

    def reports_for(self, sequences: Tensor) -> list[Report] | None:
        """One report per sequence, the last token included; `None` unless this call guarded them all."""
        with self._lock:
            found = self._locate(sequences)
            if found is None:
                return None
            steps, rows = torch.tensor(found).T
            trace = self._trace(found)
            last_tokens = sequences[torch.arange(len(found)), self._prompt.shape[1] + steps]
            depths = trace.readings[..., DEPTH].clone()  # before each token; now made into after
            moves_on = (torch.arange(1, depths.shape[1]) <= steps[:, None])[..., None]
            depths[:, :-1] = torch.where(moves_on, depths[:, 1:], depths[:, :-1])
            for step, kept in self._rows.items():
                if (ending := steps == step).any():
                    device = self._prompt.device
                    token = last_tokens[ending].to(device)
                    after = self._controller.depth_after(kept.select(rows[ending].to(device)), token)
                    for index, depth in enumerate(after):
                        depths[ending, step, index] = depth.cpu().nan_to_num()
            return build_reports(self._controller, trace, (steps + 1).tolist(), depths)
