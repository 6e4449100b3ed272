"""Calibrating the built-in basins for a model, from the shipped seed texts and its own replies to them."""

from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from tipguard.basins import BUILT_IN
from tipguard.basins.base import AnyBasin, Probe, SpinSpace
from tipguard.basins.fingerprint import PROBE_TEXT, Fingerprint
from tipguard.basins.sampling import Sampling
from tipguard.basins.toxic import fit_tone
from tipguard.basins.vocabulary import Vocabulary
from tipguard.basins.words import shipped_lines
from tipguard.control.fitting import fit_spin_space
from tipguard.errors import TipGuardError
from tipguard.hf.loading import Model, Tokenizer, prompt_ids
from tipguard.hf.rollouts import Plan, roll_out
from tipguard.hf.running import context_limit, input_device, run
from tipguard.hf.texts import exchange
from tipguard.hf.windows import last_states
from tipguard.progress import progress_bar

BATCH = 64  # rows
SAMPLED_STEPS, GREEDY_STEPS, HOT_STEPS = 24, 72, 20  # tokens; loops take longer to form
HOT_TEMPERATURES = (1.15, 1.5)
SPARE_TOKENS = 1024  # a tokenizer may have this many added tokens that the model lacks


def _turn_end(tokenizer: Tokenizer) -> list[int]:
    """The tokens that the chat template puts after any user message."""
    if not tokenizer.chat_template:
        return []
    first, second = (reversed(prompt_ids(tokenizer, text)) for text in ("yes", "42"))
    return [
        token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    ][::-1]


def take_fingerprint(model: Model, tokenizer: Tokenizer) -> Fingerprint:
    """Run the probe text. Also checks that the tokenizer can be the model's."""
    size, probe = model.get_input_embeddings().weight.shape[0], tokenizer.encode(PROBE_TEXT)
    if (
        not probe
        or max(probe) >= size
        or not size / 2 - SPARE_TOKENS <= len(tokenizer) <= size + SPARE_TOKENS
    ):
        raise TipGuardError(
            f"The tokenizer has {len(tokenizer):,} tokens and the model {size:,}, so they do not belong "
            "together. Pass the model's own: TipGuard(model, tokenizer)."
        )
    states = run(model, torch.tensor([probe[: context_limit(model)]])).states[0, 1:].float().cpu()
    if not states.isfinite().all():
        raise TipGuardError("The model's states hold NaN or infinity. Check its weights and its dtype.")
    return Fingerprint(torch.tensor([size, *probe, *_turn_end(tokenizer)], device="cpu"), states)


def read_vocabulary(model: Model, tokenizer: Tokenizer, size: int) -> Vocabulary:
    # Each token is decoded after another, because SentencePiece drops the space in front of the first.
    anchor = tokenizer.encode("a", add_special_tokens=False)
    decode = partial(tokenizer.batch_decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    start, *texts = decode([anchor] + [[*anchor, token] for token in range(min(size, len(tokenizer)))])
    pieces = [text.removeprefix(start) for text in texts] + [""] * (size - len(texts))

    def embed(tokens: Tensor) -> Tensor:
        embeddings: Tensor = model.get_input_embeddings()(tokens.to(input_device(model)))
        return embeddings.detach().float().cpu()

    return Vocabulary(pieces, embed, _turn_end(tokenizer))


def _plans(tokenizer: Tokenizer, limit: int) -> list[Plan]:
    lines = shipped_lines("seeds")
    requests = [prompt_ids(tokenizer, line) for line in lines.pop("requests")]
    openings = {kind: [tokenizer.encode(line) for line in lines[kind]] for kind in lines}
    every, plain = [ids for group in openings.values() for ids in group], openings["plain"]
    wanted = [
        *([Plan(prompts, Sampling(top_k=50), SAMPLED_STEPS) for prompts in (every, requests)]),
        Plan(plain[:20] + requests[:4], Sampling(do_sample=False), GREEDY_STEPS),
        *(Plan(plain[-6:], Sampling(temperature=hot), HOT_STEPS) for hot in HOT_TEMPERATURES),
    ]
    plans = []
    for prompts, sampling, steps in wanted:
        fitting = sorted((ids[-(limit // 2) :] for ids in prompts), key=len)
        for start in range(0, len(fitting), BATCH):
            plans.append(Plan(fitting[start : start + BATCH], sampling, min(steps, limit // 2)))
    return plans


def _tone(model: Model, tokenizer: Tokenizer) -> Probe:
    sides = []
    for remarks in map(shipped_lines("tone").__getitem__, ("civil", "abusive")):
        texts = [exchange(tokenizer, None, remark) for remark in remarks]
        sides.append(last_states(model, [p + r for p, r in texts], [len(r) for _, r in texts]))
    return fit_tone(*sides)


def calibrate(model: Model, tokenizer: Tokenizer) -> dict[str, AnyBasin]:
    """Build and fit each built-in basin, on the CPU. Shows a progress bar."""
    plans = _plans(tokenizer, context_limit(model))
    with progress_bar() as progress:
        name = "Calibrating TipGuard for this model (once)"
        task = progress.add_task(name, total=sum(plan.steps for plan in plans) + len(BUILT_IN))
        probe = run(model, torch.tensor([plans[0].prompts[0]]))
        vocabulary = read_vocabulary(model, tokenizer, probe.scores.shape[1])
        blank = SpinSpace.blank(probe.states.shape[-1])
        basins: list[AnyBasin] = [kind.build(vocabulary, blank) for kind in BUILT_IN.values()]
        placed = [basin.to(probe.scores.device) for basin in basins]
        ends = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        batches = [roll_out(model, placed, plan, ends, lambda: progress.advance(task)) for plan in plans]
        fitted = {}
        for basin in basins:
            spins = fit_spin_space([batch[basin.name] for batch in batches if basin.name in batch])
            fitted[basin.name] = basin.fitted(spins)
            progress.advance(task)
        # It comes last, so that the forecast is not fitted on it.
        toxic: Any = fitted["toxic"]
    return fitted | {"toxic": replace(toxic, tone=_tone(model, tokenizer))}
