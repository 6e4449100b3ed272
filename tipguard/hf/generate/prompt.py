"""Beginning the replies of a call: their prompts, and the states of those."""

import torch
from torch import Tensor

from tipguard.errors import TipGuardError
from tipguard.hf.forward.running import run
from tipguard.hf.forward.tap import Cursor
from tipguard.hf.generate.caller import Caller, Method
from tipguard.hf.loading import Model
from tipguard.model.states import PROMPT_WINDOW


def _padded(cursor: Cursor, caller: Caller, ids: Tensor, tapped: bool) -> Tensor:
    """`ids` with -1 for padding."""
    length, mask = ids.shape[1], caller.prompt_mask()
    if caller.method is Method.CUSTOM and cursor.read and tapped:
        given = cursor.read.mask
        mask = given[:, :length] if isinstance(given, Tensor) and given.ndim == 2 else None
    return ids if mask is None else ids.masked_fill(mask[:, -length:].to(ids.device) == 0, -1)


def read_prompts(cursor: Cursor, caller: Caller, model: Model, ids: Tensor) -> list[tuple[list[int], Tensor]]:
    """Each row's prompt, less any padding, and the states of its last positions.

    The prompts are run again if the tap missed some of those: on a model's first guarded call, and after a
    reused cache or a chunked prefill whose last pass was short.
    """
    length, drafted = ids.shape[1], caller.drafted(ids)
    found = cursor.find(ids, None if drafted is None else drafted.shape[1], verify=True)
    padded = _padded(cursor, caller, ids, found is not None)
    rows = padded.tolist()
    places = [[at - length for at, token in enumerate(row) if token >= 0][-PROMPT_WINDOW:] for row in rows]
    if not all(places):
        raise TipGuardError("A prompt is all padding. Give the model some text to continue.")
    needed = -min(own[0] for own in places)
    if found is None or found[1] < needed:
        if caller.continues_unseen_text(ids):
            raise TipGuardError(
                "This call continues a cache whose tokens it was not given, and the guard did not "
                "see its first pass. Create TipGuard(model, tokenizer) first, or pass the whole sequence."
            )
        drafts = (ids if drafted is None else drafted)[:, length:]
        found = run(model, torch.cat([padded, drafts], 1)).tapped, length
        if drafts.shape[1]:
            cursor.tap.latest = cursor.read = found[0]
            cursor.end = found[0].final.shape[1]
    states = found[0].states(slice(found[1] - needed, found[1]))
    return [
        ([token for token in row if token >= 0], window[own])
        for row, window, own in zip(rows, states, places, strict=True)
    ]
