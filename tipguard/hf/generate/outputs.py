"""Finding the replies of a call in what `generate` returned."""

from collections.abc import Sequence

from torch import Tensor

from tipguard.control.reply import Reply
from tipguard.hf.generate.call import Call
from tipguard.hf.generate.caller import Method


def _find(call: Call, rows: Sequence[int], tokens: list[int]) -> Reply | None:
    """The reply that is `tokens`, less any filler, among those that began in the given `rows`."""
    whole = next((at + 1 for at, token in enumerate(tokens) if token in call.layout.ends), len(tokens))
    candidates = [call.rows[row] for row in rows]
    if call.method is Method.BEAMS:
        prompt = candidates[0].prompt
        earlier = (one for one in reversed(call.earlier) if one.steps <= whole and one.prompt == prompt)
        candidates += earlier
    for reply in candidates:
        length = min(whole, reply.steps)
        # One step may run after the last token, where the engine defers its check for the end.
        cut_short = call.method is Method.PLAIN and length + 1 < reply.steps
        whole_row = length and not cut_short and set(tokens[length:]) <= set(call.layout.filler)
        if whole_row and reply.tokens[: length - 1] == tokens[: length - 1]:
            found = call.replies.fork(reply)
            call.replies.rewind(found, length)
            found.taken = tokens[length - 1]
            return found
    return None


def replies_in(call: Call, sequences: Tensor) -> list[Reply] | None:
    """One reply for each sequence, its last token included; `None` unless `call` guarded them all."""
    prompt, width = call.prompt.cpu(), call.prompt.shape[1]
    if sequences.shape[1] <= width:
        return None
    found = []
    for index, sequence in enumerate(sequences):
        rows = (sequence[:width] == prompt).all(1).nonzero()[:, 0].tolist()
        rows.sort(key=lambda row: row != index)
        if not rows or (reply := _find(call, rows, sequence[width:].tolist())) is None:
            return None
        found.append(reply)
    return found
