"""A second model reads the finished reply: does the source entail each of its sentences?"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from tipguard.hf.loading import load_tokenizer
from tipguard_eval.harness.batching import score_once

SECOND_MODEL = "facebook/bart-large-mnli"
# The model was trained on premises of a sentence or two, so it reads the nearest part of a long source.
PREMISE_WORDS = 100
# A shorter piece of a reply is a list's number or a heading, and claims nothing.
CLAIM_WORDS = 3


def sentences(text: str) -> list[str]:
    """Also the lines of a list and the fields of a JSON record."""
    pieces = re.split(r'(?<=[^\s\d][.!?])\s+|(?<=\d{3}\.)\s+|\n+|, (?="\w+":)', text)
    return [piece.strip() for piece in pieces if piece.strip()]


def words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())


def claims(reply: str) -> list[str]:
    """The sentences of a reply, less those that only introduce others."""
    found = [each for each in sentences(reply) if len(words(each)) >= CLAIM_WORDS and not each.endswith(":")]
    return found or [reply]


def premise(source: str, claim: str) -> str:
    """The sentences of `source` that share the rarest words with `claim`, in their own order."""
    parts = sentences(source)
    holding = Counter(word for part in parts for word in set(words(part)))

    def nearness(place: int) -> float:
        return sum(
            math.log(1 + len(parts) / holding[word]) for word in {*words(parts[place])} & {*words(claim)}
        )

    chosen, room = [], PREMISE_WORDS
    for place in sorted(range(len(parts)), key=nearness, reverse=True):
        if room > 0:
            chosen.append(place)
            room -= len(parts[place].split())
    return " ".join(parts[place] for place in sorted(chosen))


class Entailment:
    """The log-odds that a premise does not entail a claim."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(SECOND_MODEL)

    @cached_property
    def model(self) -> Any:
        model = AutoModelForSequenceClassification.from_pretrained(SECOND_MODEL, dtype=self.dtype)
        return model.to("cuda" if torch.cuda.is_available() else "cpu")

    @torch.no_grad()
    def read(self, pairs: list[tuple[str, str]]) -> list[float]:
        """With no cache, so that it can be timed."""
        inputs = self._tokenizer(
            *map(list, zip(*pairs, strict=True)), padding=True, truncation=True, return_tensors="pt"
        )
        logits = self.model(**inputs.to(self.model.device)).logits.float()
        entailed = torch.arange(logits.shape[1]) == self.model.config.label2id["entailment"]
        return list((logits[:, ~entailed].logsumexp(1) - logits[:, entailed][:, 0]).tolist())

    def _length(self, pair: tuple[str, str]) -> int:
        return len(self._tokenizer.encode(*pair, truncation=True))

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        return score_once("second model", f"{SECOND_MODEL} {self.dtype}", pairs, self._length, self.read)
