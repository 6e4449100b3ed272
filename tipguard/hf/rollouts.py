"""A model's own unguarded replies to the seed texts, as the basins see them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from tipguard.basins.base import AnyBasin
from tipguard.basins.sampling import Sampling
from tipguard.control.context import counted_positions
from tipguard.control.fitting import Examples
from tipguard.control.reporting import Trace
from tipguard.control.step import Controller
from tipguard.hf.loading import Model, left_pad
from tipguard.hf.running import padded, run


class Plan(NamedTuple):
    prompts: Sequence[Sequence[int]]
    sampling: Sampling
    steps: int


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
    model: Model, basins: Sequence[AnyBasin], plan: Plan, ends: Sequence[int], on_step: Callable[[], None]
) -> dict[str, Examples]:
    """Generate a reply to each prompt, and return the examples of each basin that such replies can enter."""
    device = basins[0].spins.axis.device
    controller = Controller(basins, plan.sampling, strength=0)
    random = torch.Generator().manual_seed(0)
    tokens = prompt = padded(left_pad(plan.prompts, device))
    cache: dict[str, Cache] = {}
    states, records, depths = [], [], []
    for step in range(plan.steps):
        fed, scores, cache = run(model, tokens, cache)
        states.append(fed[:, -1].float().cpu())
        if step == 0:
            rows, counted = controller.start(prompt, fed), counted_positions(prompt).cpu()
            prompt_states = fed[:, -counted.shape[1] :].float().cpu()
        else:
            rows = controller.advance(rows, tokens[:, -1], fed[:, -1])
        rows, record, _ = controller.step(rows, scores)
        token = _choose(scores, plan.sampling, random)
        tokens = torch.cat([tokens, token[:, None]], 1)
        records.append(record)
        depths.append(torch.stack(controller.depth_after(rows, token)).cpu())
        on_step()

    replies, trace = tokens[:, prompt.shape[1] :].cpu(), Trace.of(records)
    live = torch.isin(replies, replies.new_tensor(ends)).cumsum(1) == 0
    live[:, 0] = True
    examples = {}
    for index, (basin, depth) in enumerate(zip(controller.basins, torch.stack(depths, -1), strict=True)):
        evidence = trace.inputs(index)[1]
        outcome = basin.outcome(replies, depth * live, evidence)
        examples[basin.name] = Examples(
            prompt_states, counted, torch.stack(states, 1), evidence, outcome, live
        )
    return examples
