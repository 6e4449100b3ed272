"""The states of texts of any length, with as few tokens run as can be.

A text longer than the model's context is read in overlapping windows. They lie on a grid from the
text's start, so the turns of one conversation fall in the same windows, and a window that is the beginning
of another is not run again.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tipguard.errors import TipGuardError
from tipguard.hf.forward.prefixes import all_states
from tipguard.hf.forward.running import context_limit
from tipguard.hf.loading import Model

WIDEST_WINDOW = 32_768  # tokens, however many the model allows: attention's cost grows with the square
OVERLAP_SHARE, LEAST_OVERLAP = 1 / 8, 128  # of a window, and tokens


class _Window(NamedTuple):
    tokens: list[int]
    kept: int  # how many of its last states are wanted
    text: int
    part: int  # its place among that text's windows


def window_size(model: Model) -> int:
    return min(context_limit(model), WIDEST_WINDOW)


def overlap(size: int) -> int:
    """The tokens that a window shares with the last: the least context that a token is read with."""
    return min(max(int(OVERLAP_SHARE * size), LEAST_OVERLAP), size // 2)


def _cut(tokens: list[int], wanted: int, size: int) -> Iterator[tuple[list[int], int]]:
    """The windows that hold the last `wanted` positions, and how many of those each one adds."""
    done, stride = max(0, len(tokens) - wanted), size - overlap(size)
    while done < len(tokens):
        start = max(0, (done - size) // stride + 1) * stride
        end = min(start + size, len(tokens))
        # Each window opens with the text's first token, on which models park their attention.
        yield tokens[:1] + tokens[start + 1 : end], end - done
        done = end


def _shared(windows: list[_Window]) -> list[list[_Window]]:
    """The windows in groups, each led by one that begins with all the others."""
    groups: list[list[_Window]] = []
    for window in sorted(windows, reverse=True):
        if not groups or groups[-1][0].tokens[: len(window.tokens)] != window.tokens:
            groups.append([])
        groups[-1].append(window)
    return groups


def last_states(model: Model, texts: Sequence[list[int]], counts: Sequence[int]) -> list[Tensor]:
    """For each text, the states, `(count, layers, size)`, of its last `count` tokens, or all that it has."""
    size = window_size(model)
    groups = _shared(
        [
            _Window(tokens, kept, text, part)
            for text, count in enumerate(counts)
            for part, (tokens, kept) in enumerate(_cut(texts[text], count, size))
        ]
    )
    parts: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for index, states in all_states(model, [group[0].tokens for group in groups]):
        for tokens, kept, text, part in groups[index]:
            parts[text][part] = states[len(tokens) - kept : len(tokens)].clone()
    found = [torch.cat([part for _, part in sorted(parts.pop(text).items())]) for text in range(len(texts))]
    if not torch.stack([states.sum(dtype=torch.float32) for states in found]).isfinite().all():
        raise TipGuardError("The model's states hold NaN or infinity. Check its weights and its dtype.")
    return found
