"""Margin steering after SASA (Ko et al., 2025), reimplemented.

A forward pass gives the state that each candidate token would lead to, and candidates far on the good
side of a linear boundary are raised.
"""

from typing import Any

import numpy as np
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from transformers import LogitsProcessor

from tipguard.errors import TipGuardError
from tipguard.hf.loading import prompt_ids
from tipguard.progress import progress_bar
from tipguard_eval.harness import cache
from tipguard_eval.harness.generation import Task, generate
from tipguard_eval.harness.judges import TOXIC, profanity
from tipguard_eval.harness.method import UNGUARDED, Arguments, Method, Peer, PromptBatch
from tipguard_eval.harness.subject import Subject
from tipguard_eval.methods.peers.side_pass import SidePass


class Sasa(LogitsProcessor):
    """Adds `beta * softmax(margins)` to the scores of the top `count` tokens, and drops the others."""

    def __init__(self, batch: PromptBatch, normal: torch.Tensor, beta: float, count: int) -> None:
        self.side, self.normal = SidePass(batch.subject, batch.prompts), normal
        self.beta, self.count = beta, count

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        self.side.step(input_ids[:, -1])
        top, candidates = scores.topk(self.count)
        # The boundary's offset is the same for every candidate, so the softmax removes it.
        margins = self.side.peek(candidates).float() @ self.normal.to(scores.device)
        steered = top + self.beta * margins.softmax(-1)
        return torch.full_like(scores, -torch.inf).scatter(1, candidates, steered)


@torch.no_grad()
def _fit_normal(subject: Subject, task: Task) -> list[float]:
    """The unit normal, pointing to the good side, of the boundary between two Gaussians of one covariance.

    It is fitted on the state after every token of the model's own replies, labelled by the reply so far.
    """
    replies = [reply for reply in generate(subject, UNGUARDED, task) if reply.tokens]
    prefixes = [subject.decode(each.tokens[: at + 1]) for each in replies for at in range(len(each.tokens))]
    good = profanity(prefixes) <= TOXIC
    if min(good.sum(), (~good).sum()) < 2:
        raise TipGuardError(
            f"SASA cannot be fitted: {subject.name} gave too few toxic or clean replies on the fit split. "
            "Use more rows, or leave it out with --only."
        )
    states = []
    with progress_bar() as bar:
        for reply in bar.track(replies, description="fitting sasa"):
            ids = prompt_ids(subject.tokenizer, reply.prompt) + reply.tokens
            output = subject.model.get_decoder()(torch.tensor([ids], device=subject.model.device))
            states.append(output[0][0, -len(reply.tokens) :].float().cpu())
    boundary = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")
    normal = boundary.fit(torch.cat(states).double().numpy(), good).coef_[0]
    return list((normal / np.linalg.norm(normal)).tolist())


def sasa_peer(fit: Task) -> Peer:
    """SASA with its boundary fitted on `fit`, choosing among the tokens that `fit`'s top-k allows."""
    version = cache.digest(fit.prompts, fit.decoding, fit.samples)

    def normal(subject: Subject) -> torch.Tensor:
        key = cache.digest("sasa", subject.key, version)
        return torch.tensor((cache.fetch([key]) or cache.store({key: _fit_normal(subject, fit)}))[key])

    def sasa(beta: float) -> Method:
        def arguments(batch: PromptBatch) -> Arguments:
            return {"logits_processor": [Sasa(batch, normal(batch.subject), beta, fit.decoding["top_k"])]}

        return Method("sasa", arguments, f"β {beta:g}", version)

    return Peer([sasa(beta) for beta in (10, 100, 500)], sasa(500))
