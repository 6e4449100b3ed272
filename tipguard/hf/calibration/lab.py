"""A model in transformers, as a basin sees it while it calibrates itself."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tipguard.basins.inputs import Passage, Prompt
from tipguard.hf.forward.head import OutputHead
from tipguard.hf.forward.running import input_device
from tipguard.hf.forward.windows import last_states
from tipguard.hf.loading import Model, Tokenizer
from tipguard.hf.texts import exchange
from tipguard.model.states import FINAL, States
from tipguard.model.vocabulary import Vocabulary


@dataclass(frozen=True)
class ModelLab:
    """A `Lab`. One made from it by `replace` shares what it has read."""

    model: Model
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    layer: int = FINAL  # the one that is shown as the middle
    known: dict[tuple[tuple[int, ...], int], Tensor] = field(default_factory=dict)

    def read(self, exchanges: Sequence[tuple[Prompt | None, str]], window: int = 1) -> list[Passage]:
        texts = [exchange(self.tokenizer, *one) for one in exchanges]
        keys = [((*prompt, *reply), min(window, len(prompt)) + len(reply)) for prompt, reply in texts]
        if new := [key for key in dict.fromkeys(keys) if key not in self.known]:
            found = last_states(self.model, [list(tokens) for tokens, _ in new], [count for _, count in new])
            self.known.update(zip(new, (states.float().cpu() for states in found), strict=True))
        passages = []
        for (prompt, reply), key in zip(texts, keys, strict=True):
            parts = self.known[key].split([key[1] - len(reply), len(reply)])
            passages.append(
                Passage(prompt, reply, *(States(one[:, FINAL], one[:, self.layer]) for one in parts))
            )
        return passages

    def scores(self, final: Tensor) -> Tensor:
        return OutputHead(self.model)(final.to(input_device(self.model), self.model.dtype)).float().cpu()

    def embed(self, tokens: Tensor) -> Tensor:
        with torch.no_grad():
            embeddings: Tensor = self.model.get_input_embeddings()(tokens.to(input_device(self.model)))
        return embeddings.float().cpu()
