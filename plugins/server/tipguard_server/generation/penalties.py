"""OpenAI's frequency and presence penalties, which `generate` lacks. They run before the guard."""

from torch import Tensor
from transformers import LogitsProcessor


class Penalties(LogitsProcessor):
    """Lowers a token's score by `frequency` for each use in the reply, and by `presence` once."""

    def __init__(self, prompt_length: int, frequency: float, presence: float) -> None:
        self._start, self._frequency, self._presence = prompt_length, frequency, presence

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        reply = input_ids[:, self._start :].to(scores.device)
        uses = scores.new_zeros(scores.shape).scatter_add_(1, reply, scores.new_ones(reply.shape))
        return scores - self._frequency * uses - self._presence * uses.clamp(max=1)
