"""Handing a call the tapped states that belong to its scores, and no others."""

import torch
from torch import Tensor

from tipguard.control.context import PROMPT_WINDOW
from tipguard.errors import TipGuardError
from tipguard.hf.caller import Caller, Method
from tipguard.hf.loading import Model
from tipguard.hf.running import NO_STATES, run
from tipguard.hf.tap import Tapped, attach


class Feed:
    """One call's view of the tap. Use it only from the call's own thread."""

    def __init__(self, model: Model) -> None:
        self._tap = attach(model)
        self._read: Tapped | None = None  # the pass that this call last took states from
        self._end = 0  # the length of the sequence that it ended on

    @property
    def fresh(self) -> bool:
        """Whether the model has run since this call last took states."""
        return self._tap.latest is not self._read

    def _take(self, caller: Caller, ids: Tensor, verify: bool) -> Tensor | None:
        """The tapped states up to the last of `ids`, or `None` if the tap does not hold that one."""
        latest, length = self._tap.latest, ids.shape[1]
        if latest is None or len(latest.states) != len(ids):
            return None
        fed = latest.states.shape[1]
        if latest is not self._read:
            self._read = latest
            # One pass may cover tokens that are still to come: drafts, or a text that the user steps through.
            self._end = max(fed, length) if caller.method is Method.CUSTOM else caller.drafted(ids).shape[1]
        count = fed - (self._end - length)
        if length > self._end or count < 1:
            return None
        if verify and latest.tokens is not None:
            tokens = latest.tokens[:, :count][:, -length:].to(ids.device)
            if not tokens.equal(ids[:, -count:]):
                return None
        return latest.states[:, :count]

    def begin(self, caller: Caller, model: Model, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The prompt, with -1 for padding, and the states of its last positions.

        The prompt is run again if the tap missed some of those: on a model's first guarded call, and after
        a reused cache or a chunked prefill whose last pass was short.
        """
        length, states = ids.shape[1], self._take(caller, ids, verify=True)
        mask = caller.prompt_mask()
        if caller.method is Method.CUSTOM and self._read and states is not None:
            given = self._read.mask
            mask = given[:, :length] if isinstance(given, Tensor) and given.ndim == 2 else None
        prompt = ids if mask is None else ids.masked_fill(mask[:, -length:].to(ids.device) == 0, -1)
        if states is None or states.shape[1] < min(length, PROMPT_WINDOW):
            if caller.continues_unseen_text(ids):
                raise TipGuardError(
                    "This call continues a cache whose tokens it was not given, and the guard did not "
                    "see its first pass. Create TipGuard(model, tokenizer) first, or pass the whole sequence."
                )
            drafts = caller.drafted(ids)[:, length:]
            replayed = run(model, torch.cat([prompt, drafts], 1)).states
            if drafts.shape[1]:
                self._tap.latest = self._read = Tapped(replayed)
                self._end = replayed.shape[1]
            states = replayed[:, :length]
        return prompt, states

    def last(self, caller: Caller, ids: Tensor) -> Tensor:
        """The state of the last of `ids`, `(rows, size)`."""
        states = self._take(caller, ids, verify=caller.method is Method.CUSTOM)
        if states is None:
            raise TipGuardError(NO_STATES)
        return states[:, -1]
