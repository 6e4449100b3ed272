"""Grouping rows of similar length, and working through those that the cache lacks."""

from collections.abc import Callable, Sequence
from typing import Any

from tipguard.progress import progress_bar
from tipguard_eval.harness import cache

MAX_ROWS = 128
# Tokens in one scoring pass. Each costs a row of logits, so this bounds memory at about 1 GB.
SCORING_TOKENS = 1024


def batches(lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Row numbers, shortest rows first, in batches that hold at most `max_tokens` once padded."""
    groups: list[list[int]] = []
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        if not groups or len(groups[-1]) == MAX_ROWS or (len(groups[-1]) + 1) * lengths[row] > max_tokens:
            groups.append([])
        groups[-1].append(row)
    return groups


def score_once[Item](
    title: str,
    scorer: str,
    items: Sequence[Item],
    length: Callable[[Item], int],
    score: Callable[[list[Item]], list[Any]],
    prepare: Callable[[], object] = lambda: None,
) -> list[Any]:
    """`score` of every item. An item that `scorer` has met before, in this run or another, is not redone.

    `prepare` runs first if there is work to do, so that it may show progress of its own.
    """
    keys = [cache.digest(scorer, item) for item in items]
    known = cache.fetch(keys)
    pending = list({key: item for key, item in zip(keys, items, strict=True) if key not in known}.items())
    if pending:
        prepare()
        groups = batches([length(item) for _, item in pending], SCORING_TOKENS)
        with progress_bar() as bar:
            for group in bar.track(groups, description=title):
                values = score([pending[row][1] for row in group])
                known |= cache.store(dict(zip((pending[row][0] for row in group), values, strict=True)))
    return [known[key] for key in keys]
