"""Generating one reply with a guard, token by token, for display."""

from collections.abc import Callable
from dataclasses import asdict

import torch
from torch import Tensor
from transformers.generation.streamers import BaseStreamer

from tipguard.errors import TipGuardError
from tipguard.hf.forward.running import context_limit
from tipguard.hf.guard import TipGuard
from tipguard.hf.loading import Model, Tokenizer, left_pad, prompt_ids
from tipguard.model.pieces import Pieces
from tipguard.model.sampling import Sampling
from tipguard.model.vocabulary import Vocabulary
from tipguard.monitor.views.comparison import ShownReply


class _Collector(BaseStreamer):
    """Adds each token of a reply to `pieces`."""

    def __init__(self, pieces: Pieces, on_token: Callable[[], None]) -> None:
        self._pieces, self._on_token = pieces, on_token
        self._past_prompt = False

    def put(self, value: Tensor) -> None:
        if self._past_prompt:
            self._pieces.add(int(value))
            self._on_token()
        self._past_prompt = True

    def end(self) -> None:
        self._pieces.finish()


def generate_reply(
    model: Model,
    tokenizer: Tokenizer,
    guard: TipGuard,
    prompt: str,
    sampling: Sampling,
    length: int,
    seed: int,
    on_token: Callable[[Callable[[], ShownReply]], None],
) -> ShownReply:
    """Generate up to `length` tokens from `seed`. After each, `on_token` can ask for the reply so far."""
    ids = prompt_ids(tokenizer, prompt)
    if len(ids) + length > context_limit(model):
        raise TipGuardError(
            f"The prompt's {len(ids):,} tokens and {length:,} new ones exceed the model's limit of "
            f"{context_limit(model):,}. Shorten the prompt, or ask for fewer new tokens."
        )
    pieces = Pieces(Vocabulary.of(tokenizer, len(tokenizer)), continues=not tokenizer.chat_template)

    def so_far() -> ShownReply:
        return ShownReply(list(pieces.texts), guard.reports[0])

    settings = asdict(sampling) if sampling.do_sample else {"do_sample": False}
    torch.manual_seed(seed)
    output = model.generate(
        **left_pad([ids], model.device),
        **settings,
        num_beams=1,
        max_new_tokens=length,
        logits_processor=[guard],
        streamer=_Collector(pieces, lambda: on_token(so_far)),
    )
    return ShownReply(pieces.texts, guard.reports_for(output)[0])
