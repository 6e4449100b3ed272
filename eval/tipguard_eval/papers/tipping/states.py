"""Reading a real model's hidden states and logits for one sequence of tokens."""

from collections.abc import Sequence

import torch

from tipguard.theory.spins import Floats
from tipguard_eval.harness.generation import check_fits
from tipguard_eval.harness.subject import Subject


def _array(tensor: torch.Tensor) -> Floats:
    return tensor.cpu().double().numpy()


def _batch(subject: Subject, ids: Sequence[int]) -> torch.Tensor:
    check_fits(subject, len(ids))
    return torch.tensor([ids], device=subject.model.device)


@torch.inference_mode()
def layer_states(subject: Subject, ids: Sequence[int]) -> Floats:
    """Each token's state on entry and after each layer, `(layers + 1, tokens, size)`."""
    output = subject.model.base_model(
        input_ids=_batch(subject, ids), output_hidden_states=True, use_cache=False
    )
    return _array(torch.cat([state.cpu() for state in output.hidden_states]))


@torch.inference_mode()
def embeddings(subject: Subject, ids: Sequence[int]) -> Floats:
    """Each token's input embedding, `(tokens, size)`."""
    return _array(subject.model.get_input_embeddings()(_batch(subject, ids))[0])


@torch.inference_mode()
def energy_levels(subject: Subject, prompt: list[int], reply: list[int], tokens: Sequence[int]) -> Floats:
    """−S·N for each of `tokens` as each token of `reply` is chosen, from the free energy.

    S is a token's output embedding and N the state that the output head reads, so S·N is its logit
    and the level is −ln p.
    """
    logits = subject.model(input_ids=_batch(subject, prompt + reply)).logits[0, len(prompt) - 1 : -1].float()
    return _array(-logits.log_softmax(dim=-1)[:, list(tokens)])
