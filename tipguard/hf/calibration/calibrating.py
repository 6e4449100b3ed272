"""Having basins calibrate themselves for a model, and taking the fingerprint that ties them to it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import torch

from tipguard.basins.base import AnyBasin
from tipguard.errors import TipGuardError
from tipguard.fitting.forecast import fit_spin_space
from tipguard.hf.calibration.lab import ModelLab
from tipguard.hf.calibration.rollouts import plans_for, roll_out
from tipguard.hf.forward.running import context_limit, run
from tipguard.hf.loading import Model, Tokenizer, prompt_ids
from tipguard.model.fingerprint import PROBE_TEXT, Fingerprint
from tipguard.model.states import FINAL, MIDDLE
from tipguard.model.vocabulary import Vocabulary
from tipguard.progress import progress_bar

SPARE_TOKENS = 1024  # a tokenizer may have this many added tokens that the model lacks


def _turn_end(tokenizer: Tokenizer) -> list[int]:
    """The tokens that the chat template puts after any user message."""
    if not tokenizer.chat_template:
        return []
    first, second = (reversed(prompt_ids(tokenizer, text)) for text in ("yes", "42"))
    return [
        token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    ][::-1]


def examine(model: Model, tokenizer: Tokenizer) -> tuple[Fingerprint, Vocabulary]:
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
    result = run(model, torch.tensor([probe[: context_limit(model)]]))
    states = result.tapped.states()[0, 1:].float().cpu()
    if not states.isfinite().all():
        raise TipGuardError("The model's states hold NaN or infinity. Check its weights and its dtype.")
    tokens = torch.tensor([size, *probe, *_turn_end(tokenizer)], device="cpu")
    fingerprint = Fingerprint(tokens, states[:, FINAL], states[:, MIDDLE] if states.shape[1] > 1 else None)
    return fingerprint, Vocabulary.of(tokenizer, result.scores.shape[1])


def calibrate(lab: ModelLab, kinds: Sequence[type[AnyBasin]], has_middle: bool) -> list[AnyBasin]:
    """Each kind of basin for the lab's model, on the CPU. They share one set of rollouts and one bar."""
    with progress_bar() as progress, torch.no_grad():
        names = ", ".join(kind.name for kind in kinds)
        task = progress.add_task(f"Calibrating {names} for this model (once)", total=None)
        basins = []
        for kind in kinds:
            basin = kind.calibrate(lab)
            if kind.reads_middle and has_middle:
                basin = replace(kind.calibrate(replace(lab, layer=MIDDLE)), final_fit=basin)
            basins.append(basin)
        fits = [fit for one in basins if one.learns_from_rollouts for fit in (one, one.final_fit) if fit]
        plans = plans_for(lab, fits)
        progress.update(task, total=sum(plan.steps for plan in plans) + 1)
        batches = [roll_out(lab, fits, plan, lambda: progress.advance(task)) for plan in plans]
        spins = {fit: fit_spin_space([batch[fit] for batch in batches if fit in batch]) for fit in fits}
        progress.advance(task)

    def forecasting(basin: AnyBasin) -> AnyBasin:
        whole = replace(basin, final_fit=basin.final_fit and forecasting(basin.final_fit))
        return whole.forecasting(spins[basin]) if basin in spins else whole

    return list(map(forecasting, basins))
