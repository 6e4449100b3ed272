"""A model's own unguarded replies to the shipped seed texts, as the basins see them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tipguard.basins.base import AnyBasin
from tipguard.basins.inputs import shipped_lines
from tipguard.basins.tips import TIPPED
from tipguard.control.policy import Rule
from tipguard.control.records import DEPTH, FIRST_EVIDENCE, Records, path
from tipguard.control.replies import Replies
from tipguard.fitting.forecast import Runs
from tipguard.hf.calibration.lab import ModelLab
from tipguard.hf.forward.running import context_limit, padded, run
from tipguard.hf.loading import prompt_ids
from tipguard.model.sampling import Sampling
from tipguard.model.states import FINAL, PROMPT_WINDOW, counted_positions

BATCH = 64  # rows
SAMPLED_STEPS, GREEDY_STEPS, HOT_STEPS = 24, 72, 20  # tokens; a greedy reply takes longer to go bad
HOT_TEMPERATURES = (1.15, 1.5)


class Plan(NamedTuple):
    prompts: Sequence[list[int]]
    sampling: Sampling
    steps: int


def plans_for(lab: ModelLab, basins: Sequence[AnyBasin]) -> list[Plan]:
    """The batches whose replies can enter any of the basins."""
    lines, half = shipped_lines(__package__, "seeds"), context_limit(lab.model) // 2
    requests = [prompt_ids(lab.tokenizer, line) for line in lines.pop("requests")]
    openings = {kind: [lab.tokenizer.encode(line) for line in lines[kind]] for kind in lines}
    every, plain = [ids for group in openings.values() for ids in group], openings["plain"]
    wanted = [
        *([Plan(prompts, Sampling(top_k=50), SAMPLED_STEPS) for prompts in (every, requests)]),
        Plan(plain[:20] + requests[:4], Sampling(do_sample=False), GREEDY_STEPS),
        *(Plan(plain[-6:], Sampling(temperature=hot), HOT_STEPS) for hot in HOT_TEMPERATURES),
    ]
    plans = []
    for prompts, sampling, steps in wanted:
        fitting = sorted((ids[-half:] for ids in prompts), key=len)
        for start in range(0, len(fitting), BATCH):
            plans.append(Plan(fitting[start : start + BATCH], sampling, min(steps, half)))
    return [plan for plan in plans if any(basin.possible(plan.sampling) for basin in basins)]


def _choose(scores: Tensor, sampling: Sampling, random: torch.Generator) -> Tensor:
    """Draw by the inverse CDF: one number per row from a private generator, whatever the device."""
    if not sampling.do_sample:
        return scores.argmax(1)
    kept, tokens = scores.topk(min(sampling.top_k, scores.shape[1])) if sampling.top_k else (scores, None)
    cumulative = (kept / sampling.temperature).softmax(1).cumsum(1)
    draw = torch.rand(len(scores), 1, generator=random, device="cpu", dtype=torch.float32).to(scores.device)
    choice = torch.searchsorted(cumulative, draw).clamp(max=kept.shape[1] - 1)
    return (choice if tokens is None else tokens.gather(1, choice))[:, 0]


def roll_out(
    lab: ModelLab, basins: Sequence[AnyBasin], plan: Plan, on_step: Callable[[], None]
) -> dict[AnyBasin, Runs]:
    """Generate a reply to each prompt, and return them as each basin that they can enter saw them."""
    prompt, random = padded(plan.prompts), torch.Generator().manual_seed(0)
    tapped, scores, cache = run(lab.model, prompt, caching=True)
    tokens, window = prompt.to(scores.device), tapped.states(slice(-PROMPT_WINDOW, None)).to(scores.device)
    rules = [Rule(basin.name, basin.to(scores.device), "watch", TIPPED, "") for basin in basins]
    replies = Replies(rules, lab.vocabulary)
    rows = [
        replies.open(ids, plan.sampling, window=own) for ids, own in zip(plan.prompts, window, strict=True)
    ]
    finals = []
    for step in range(plan.steps + 1):  # one more, for the depth after the last token
        states = tapped.states(-1).to(scores.device)
        replies.step(rows, tokens[:, -1], states, scores)
        if step < plan.steps:
            finals.append(states[:, FINAL].float().cpu())
            tokens = torch.cat([tokens, _choose(scores, plan.sampling, random)[:, None]], 1)
            tapped, scores, cache = run(lab.model, tokens, cache, caching=True)
            on_step()

    written = tokens[:, prompt.shape[1] :].cpu()
    live = torch.isin(written, written.new_tensor(lab.vocabulary.ends)).cumsum(1) == 0
    live[:, 0] = True
    readings = torch.tensor(np.stack([Records.of(path(row.last), len(rules)).readings for row in rows]))
    start, runs = (window[:, :, FINAL].float().cpu(), counted_positions(prompt), torch.stack(finals, 1)), {}
    for basin, own in zip(basins, readings.unbind(2), strict=True):
        if basin.possible(plan.sampling):
            evidence = own[:, :-1, FIRST_EVIDENCE:]
            runs[basin] = Runs(
                *start, evidence, basin.outcome(written, own[:, 1:, DEPTH] * live, evidence), live
            )
    return runs
