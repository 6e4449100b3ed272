"""The worker's side of the start-up check: are these the model's states, and is it the calibrated model?"""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from tipguard.basins.base import AnyBasin
from tipguard.errors import TipGuardError
from tipguard.store.matching import Candidates, ProbeTokens
from tipguard_vllm.messages import PROBE
from tipguard_vllm.runners import Pass

LOGIT_TOLERANCE = 0.05  # of the logits' standard deviation
ANY_TEXT = (1, 2, 3, 4)  # where no basin depends on the model, the states are still checked


def probes_of(candidates: Candidates) -> dict[str, ProbeTokens]:
    """The prompts of the start-up check, by request id."""
    return {f"{PROBE}{index}": probe for index, probe in enumerate(candidates.probes or [ANY_TEXT])}


class StartupCheck:
    """Follows the scheduler's probes, which come one at a time, in the order of `probes_of`."""

    def __init__(self, candidates: Candidates, tolerance: float) -> None:
        self._candidates, self._tolerance = candidates, tolerance
        self._probes = probes_of(candidates)
        self._states: defaultdict[ProbeTokens, list[Tensor]] = defaultdict(list)

    def concerns(self, latest: Pass) -> bool:
        """False for the passes with which vLLM warms itself up."""
        return latest.ids[0] in self._probes

    def follow(self, latest: Pass, logits: Tensor, head: Callable[[Tensor], Tensor]) -> list[AnyBasin] | None:
        """Check one pass. After the last, return the basins that belong to the model."""
        self._states[self._probes[latest.ids[0]]].append(latest.states_of(0).clone())
        legal = logits.isfinite()
        error = (head(latest.last()[1]).float() - logits)[legal].square().mean().sqrt()
        if not error <= LOGIT_TOLERANCE * logits[legal].std():
            raise TipGuardError(
                "The states that TipGuard reads do not reproduce this engine's logits. If another logits "
                "processor changes them, list TipGuard's first; or use a vLLM that docs/engines.md lists."
            )
        if len(self._states) < len(self._probes) or not latest.choosing[0]:
            return None
        return self._candidates.choose(lambda probe: torch.cat(self._states[probe]), self._tolerance)
