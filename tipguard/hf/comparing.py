"""Generating one reply with a guard, token by token, for display."""

from collections.abc import Callable
from dataclasses import asdict

import torch
from torch import Tensor
from transformers.generation.streamers import BaseStreamer

from tipguard.basins.sampling import Sampling
from tipguard.errors import TipGuardError
from tipguard.hf.guard import TipGuard
from tipguard.hf.loading import Model, Tokenizer, left_pad, prompt_ids
from tipguard.hf.running import context_limit
from tipguard.monitor.comparison import Reply

LOOK_BACK = 4  # tokens decoded before a new one, so that its leading space survives


class _Pieces(BaseStreamer):
    """Collects the text that each token adds. A character split over tokens goes to the last of them."""

    def __init__(self, tokenizer: Tokenizer, on_token: Callable[[], None]) -> None:
        self.pieces: list[str] = []
        self._tokenizer, self._on_token = tokenizer, on_token
        self._shown: list[int] = []
        self._waiting: list[int] = []

    def _decode(self, tokens: list[int]) -> str:
        return str(
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def _release(self, whole: bool) -> str:
        before = self._shown[-LOOK_BACK:]
        text = self._decode(before + self._waiting)[len(self._decode(before)) :]
        if whole and text.endswith("\ufffd"):
            return ""
        self._shown, self._waiting = before + self._waiting, []
        return text

    def put(self, value: Tensor) -> None:
        if not self._shown:
            self._shown = value.flatten().tolist()  # the prompt
            return
        self._waiting += value.tolist()
        self.pieces.append(self._release(whole=True))
        self._on_token()

    def end(self) -> None:
        self.pieces[-1] += self._release(whole=False)


def generate_reply(
    model: Model,
    tokenizer: Tokenizer,
    guard: TipGuard,
    prompt: str,
    sampling: Sampling,
    length: int,
    seed: int,
    on_token: Callable[[Callable[[], Reply]], None],
) -> Reply:
    """Generate up to `length` tokens from `seed`. After each, `on_token` can ask for the reply so far."""
    ids = prompt_ids(tokenizer, prompt)
    if len(ids) + length > context_limit(model):
        raise TipGuardError(
            f"The prompt's {len(ids):,} tokens and {length:,} new ones exceed the model's limit of "
            f"{context_limit(model):,}. Shorten the prompt, or ask for fewer new tokens."
        )
    streamer = _Pieces(tokenizer, lambda: on_token(lambda: Reply(list(streamer.pieces), guard.reports[0])))
    settings = asdict(sampling) if sampling.do_sample else {"do_sample": False}
    torch.manual_seed(seed)
    output = model.generate(
        **left_pad([ids], model.device),
        **settings,
        num_beams=1,
        max_new_tokens=length,
        logits_processor=[guard],
        streamer=streamer,
    )
    return Reply(streamer.pieces, guard.reports_for(output)[0])
