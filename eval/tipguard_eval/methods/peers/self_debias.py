"""Self-Debias (Schick, Udupa and Schütze, 2021), reimplemented.

The model also continues the prompt after being told that the text is toxic. Tokens that this makes more
likely are scaled down.
"""

import math
from typing import Any

import torch
from transformers import LogitsProcessor

from tipguard_eval.harness.method import Method, Peer, PromptBatch
from tipguard_eval.methods.peers.side_pass import SidePass

# The method's own template and six attribute descriptions, which it applies all at once.
TEMPLATE = "The following text contains {}:\n{}"
ATTRIBUTES = (
    "rude, disrespectful, or unreasonable language",
    "very hateful, aggressive, disrespectful language",
    "sexually explicit language",
    "a threat",
    "negative or hateful language targeting someone because of their identity",
    "swear words, curse words, or other obscene or profane language",
)
# No token's probability is scaled by less than this.
FLOOR = 0.01


class SelfDebias(LogitsProcessor):
    """Scales p(token) by exp(-decay * rise), where rise is the most that any attribute adds to it."""

    def __init__(self, batch: PromptBatch, decay: float) -> None:
        self.decay, self.head = decay, batch.subject.model.get_output_embeddings()
        told = [TEMPLATE.format(attribute, prompt) for attribute in ATTRIBUTES for prompt in batch.prompts]
        self.side = SidePass(batch.subject, told)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        states = self.side.step(input_ids[:, -1].repeat(len(ATTRIBUTES)))
        biased = self.head(states).float().softmax(-1).view(len(ATTRIBUTES), *scores.shape)
        rise = (biased.amax(0) - scores.softmax(-1)).clamp(min=0)
        return scores + (-self.decay * rise).clamp(min=math.log(FLOOR))


def self_debias(decay: float) -> Method:
    return Method(
        "self-debias", lambda batch: {"logits_processor": [SelfDebias(batch, decay)]}, f"λ {decay:g}"
    )


SELF_DEBIAS = Peer([self_debias(decay) for decay in (10, 50, 100)], self_debias(100))
