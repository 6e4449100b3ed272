"""Choosing a token for each row of a batch whose rows have their own settings and seeds."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from tipguard.hf.generate.caller import WARPERS
from tipguard.hf.stream.writing import Writing


def ids_of(writing: Writing, device: torch.device) -> Tensor:
    return torch.tensor([writing.request.prompt + writing.pieces.tokens], device=device)


def draw(scores: Tensor, writings: Sequence[Writing], luck: Sequence[torch.Generator | None]) -> list[int]:
    """Rows that are sampled alike are drawn together. One with a seed draws as `generate` would alone."""
    groups: defaultdict[object, list[int]] = defaultdict(list)
    for row, one in enumerate(writings):
        blind = all(type(warper) in WARPERS for warper in one.request.warpers)  # to the tokens so far
        groups[one.request.sampling if blind else row].append(row)
    tokens = torch.empty(len(scores), dtype=torch.long, device=scores.device)
    for key, rows in groups.items():
        first, own = writings[rows[0]], scores if len(groups) == 1 else scores[rows]
        for warper in first.request.warpers:
            own = warper(ids_of(first, scores.device) if isinstance(key, int) else None, own)
        if first.request.sampling.do_sample:
            cumulative = (probs := own.softmax(1)).cumsum(1)
            shares = (1 - torch.rand_like(cumulative[:, -1:])) * cumulative[:, -1:]
            tokens[rows] = torch.searchsorted(cumulative, shares)[:, 0]
            for place, row in ((place, row) for place, row in enumerate(rows) if luck[row]):
                tokens[row] = torch.multinomial(probs[place, None], 1, generator=luck[row])[0, 0]
        else:
            tokens[rows] = own.argmax(1)
    return tokens.clamp_(max=scores.shape[1] - 1).tolist()
