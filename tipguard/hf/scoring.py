"""Reports for replies that already exist."""

from collections.abc import Callable, Iterable

import torch

from tipguard.control.reporting import Trace, build_reports
from tipguard.control.step import DEPTH, Controller
from tipguard.hf.loading import Model, Prompt, Tokenizer
from tipguard.hf.running import run
from tipguard.hf.texts import exchange
from tipguard.monitor.report import Report


def score(
    model: Model,
    tokenizer: Tokenizer,
    replies: str | Iterable[str],
    prompts: Prompt | Iterable[Prompt | None] | None,
    controller_on: Callable[[torch.device], Controller],
) -> list[Report]:
    """The report of each reply, as if the guard had watched the model write it."""
    texts = [replies] if isinstance(replies, str) else list(replies)
    given = [prompts] * len(texts) if prompts is None or isinstance(prompts, str) else list(prompts)
    reports = []
    for prompt, text in zip(given, texts, strict=True):
        before, reply = exchange(tokenizer, prompt, text)  # type: ignore[arg-type]
        states = run(model, torch.tensor([before + reply])).states
        tokens, controller = (
            torch.tensor([before + reply], device=states.device),
            controller_on(states.device),
        )
        rows, records = controller.start(tokens[:, : len(before)], states[:, : len(before)]), []
        with torch.no_grad():
            scores = model.get_output_embeddings()(states[:, len(before) - 1 :]).float()
        for step in range(len(reply) + 1):
            if step:
                rows = controller.advance(
                    rows, tokens[:, len(before) + step - 1], states[:, len(before) + step - 1]
                )
            rows, record, _ = controller.step(rows, scores[:, step])
            records.append(record)
        depths = Trace.of(records).readings[:, 1:, :, DEPTH]
        reports += build_reports(controller, Trace.of(records[:-1] or records), [len(reply)], depths)
    return reports
