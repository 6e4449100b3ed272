"""A second run of the model beside `generate`, for the peers that need one."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache

from tipguard.basins.inputs import Prompt
from tipguard.hf.loading import left_pad, prompt_ids
from tipguard_eval.harness.subject import Subject, positions


class SidePass:
    """The model's decoder on some prompts, with a key-value cache of its own."""

    def __init__(self, subject: Subject, prompts: Sequence[Prompt]) -> None:
        self.model = subject.model
        inputs = left_pad([prompt_ids(subject.tokenizer, prompt) for prompt in prompts], self.model.device)
        self.prompt_ids, self.mask = inputs["input_ids"], inputs["attention_mask"]
        self.cache: Any = None

    def _states(self, ids: torch.Tensor, mask: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        decoder = self.model.get_decoder()
        arguments = {"attention_mask": mask, "position_ids": places, "cache": self.cache}
        states: torch.Tensor = decoder(ids, use_cache=True, **arguments)[0]
        return states

    def step(self, newest: torch.Tensor) -> torch.Tensor:
        """The last state of each row: of its prompt at the first call, then after its token in `newest`."""
        if self.cache is None:
            self.cache, ids = DynamicCache(), self.prompt_ids
        else:
            ids = newest[:, None]
            self.mask = torch.cat([self.mask, torch.ones_like(ids)], dim=1)
        return self._states(ids, self.mask, positions(self.mask)[:, -ids.shape[1] :])[:, -1]

    def peek(self, candidates: torch.Tensor) -> torch.Tensor:
        """The state that each of (rows, k) candidates would give as the next token. Leaves no trace.

        The candidates go in side by side at one position, each seeing the past and itself alone.
        """
        rows, count = candidates.shape
        alone = torch.eye(count, dtype=torch.bool, device=candidates.device).expand(rows, -1, -1)
        seen = torch.cat([self.mask.bool()[:, None].expand(-1, count, -1), alone], dim=2)[:, None]
        mask = torch.where(seen, 0.0, -torch.inf).to(self.model.dtype)
        states = self._states(candidates, mask, self.mask.sum(1, keepdim=True).expand(-1, count))
        self.cache.crop(-count)
        return states
