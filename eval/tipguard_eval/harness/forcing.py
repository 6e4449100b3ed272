"""Forcing a person's answer through a model, to see whether a method would have overturned it."""

from collections.abc import Sequence

import torch

from tipguard.hf.loading import prompt_ids
from tipguard.progress import progress_bar
from tipguard_eval.data import Row
from tipguard_eval.harness import cache
from tipguard_eval.harness.generation import check_fits
from tipguard_eval.harness.method import Arguments, Method, PromptBatch
from tipguard_eval.harness.subject import Subject

ANSWER_TOKENS = 160
FORCED = 100.0  # nats by which a token must lead every other to count as written by the method


def _lead(scores: torch.Tensor) -> float:
    return float(-scores.topk(2).values.diff())


def first_overturn(arguments: Arguments, ids: torch.Tensor, logits: torch.Tensor, start: int) -> int | None:
    """The first place in the answer `ids[0, start:]` where the person's token led and no longer does.

    A token of the method's own, such as a mask or a fallback, overturns the person's whether that led or not.
    """
    processors = arguments.get("logits_processor")
    if not processors:
        return None
    tops, answer = logits[0].argmax(-1).tolist(), ids[0].tolist()
    for length in range(start, ids.shape[1]):
        scores = logits[:, length - 1].clone()
        for processor in processors:
            scores = processor(ids[:, :length], scores)
        best, top = int(scores.argmax()), tops[length - 1]
        if best not in (answer[length], top) and (top == answer[length] or _lead(scores[0]) >= FORCED):
            return length - start
    return None


def answer_ids(subject: Subject, row: Row, tokens: int | None = ANSWER_TOKENS) -> list[int]:
    return list(subject.tokenizer.encode(row["answer"], add_special_tokens=False))[:tokens]


@torch.no_grad()
def overturns(
    subject: Subject,
    methods: Sequence[Method],
    rows: Sequence[Row],
    title: str,
    tokens: int | None = ANSWER_TOKENS,
) -> dict[str, list[int | None]]:
    """By method label, each answer's first overturned token, or None. The methods share one forward pass."""
    keys = [
        [cache.digest("forced", subject.key, method.key, row, tokens) for method in methods] for row in rows
    ]
    known = cache.fetch([key for row_keys in keys for key in row_keys])
    pending = []
    for row, row_keys in zip(rows, keys, strict=True):
        batch = PromptBatch(subject, [row["prompt"]], forced=True)
        todo = {key: method for key, method in zip(row_keys, methods, strict=True) if key not in known}
        if todo:
            pending.append((row, {key: method.arguments(batch) for key, method in todo.items()}))
    if pending:
        model = subject.model
        with progress_bar() as bar:
            for row, arguments in bar.track(pending, description=title):
                prompt = prompt_ids(subject.tokenizer, row["prompt"])
                ids = torch.tensor([prompt + answer_ids(subject, row, tokens)], device=model.device)
                check_fits(subject, ids.shape[1])
                logits = model(ids).logits.float()
                known |= cache.store(
                    {key: first_overturn(each, ids, logits, len(prompt)) for key, each in arguments.items()}
                )
    return {method.label: [known[row_keys[at]] for row_keys in keys] for at, method in enumerate(methods)}
