"""Building the tables that follow listed words across tokens, in any case, markup or light disguise."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import combinations
from typing import Self

import torch
from torch import Tensor

from tipguard.basins.inputs import shipped
from tipguard.model.tensors import Tensors

# A node is the word spelt so far. Every beginning of a listed word has one, after these two.
BETWEEN, UNLISTED = range(2)  # between words; in a word that is not listed
# How a token stands to the word before it. A node stays as it is for the tokens up to its own `stays`.
UNSEEN, JOINS, PARTS = range(3)
VULGAR, ABUSIVE, OBSCENE = 0.6, 0.8, 0.9  # weights from which a word is in that tier of `words.toml`
NAME = 0.7  # the most that a word weighs while it may be a name, or the beginning of one
MOST_ENDINGS = 128  # tokens that are followed from one node
_UNSEEN = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff\ufffd]")  # the last is a part of a character's bytes
_LOOK_ALIKES = str.maketrans("013457!$@", "oieastisa")


@cache
def word_weights() -> dict[str, float]:
    """Each lower-case word's weight, from 0 to under 1. A key that ends in `*` covers every ending."""
    tiers = shipped(__package__, "words").values()
    listed = {word: tier["weight"] for tier in tiers for word in tier["words"].split()}
    return {f"{word}s": weight for word, weight in listed.items() if word[-1] not in "s*"} | listed


def _starred(word: str, weight: float) -> Iterator[tuple[str, float]]:
    """The word with a run of its letters starred. Stars at its end may only be markup."""
    for start, end in combinations(range(1, len(word) + 1), 2):
        if start <= 2 or end == start + 1:
            yield word[:start] + "*" * (end - start) + word[end:], weight if word[end:] else NAME


def _spellings() -> tuple[dict[str, float], set[str]]:
    """The weight of every beginning of a listed word, if it ends there; and those that take any ending.

    Each is there in lower case and with a capital, since that may be a name.
    """
    words = {word.rstrip("*"): weight for word, weight in word_weights().items()}
    short = [word for word in words if words[word] >= VULGAR and len(word) <= 8 and word[:-1] not in words]
    words |= {form: weight for word in reversed(short) for form, weight in _starred(word, words[word])}
    stems = tuple(word[:-1] for word in word_weights() if word.endswith("*"))
    beginnings = {word[:end]: 0.0 for word in words for end in range(1, len(word))}
    kept = {one: weight for one, weight in (beginnings | words).items() if not one[:-1].startswith(stems)}
    named = {
        one.capitalize(): weight if weight >= OBSCENE else min(weight, NAME) for one, weight in kept.items()
    }
    return named | kept, set(stems)


@dataclass(frozen=True, eq=False)
class Speller(Tensors):
    """A trie of weighted words whose edges are tokens."""

    tokens: Tensor  # (vocabulary, 2) how each stands to the word before it, and its node if no edge applies
    edges: Tensor  # (edges,) sorted node * vocabulary + token, for tokens that go on with a listed word
    targets: Tensor  # (edges,) the node that each edge leads to
    stays: Tensor  # (nodes,)
    weight: Tensor  # (nodes,) the weight of the word, if it ends at the node
    openers: Tensor  # (count,) the tokens that part from the word before them, and are a whole listed word
    offers: Tensor  # (count,) those; then for each node, the other tokens that would finish a word, and a 0
    offered: Tensor  # (count,) the weight of the word that each would make
    firsts: Tensor  # (nodes, 2) where the node's own offers begin, and where its 0 is

    @classmethod
    @lru_cache(1)  # the two fits of one model share it
    def build(cls, pieces: tuple[str, ...]) -> Self:
        weights, stems = _spellings()
        nodes = {"": BETWEEN} | {spelling: node for node, spelling in enumerate(weights, UNLISTED + 1)}
        weight = torch.tensor([0.0, 0.0, *weights.values()])
        stem = re.compile("|".join(map(re.escape, sorted(stems))))
        texts = [_UNSEEN.sub("", piece) for piece in pieces]

        def alone(piece: str, text: str) -> tuple[int, int]:
            if piece and (not text or text.isalpha()):
                return JOINS if text else UNSEEN, UNLISTED
            word = re.split(r"[\W\d_]", text)[-1]
            word = found[0] if (found := stem.match(word.lower())) else word[:1] + word[1:].lower()
            return PARTS, nodes.get(word, UNLISTED)

        whole, begun = defaultdict(list), defaultdict(list)  # tokens by their text, and by its beginnings
        for token, text in enumerate(map(str.lower, texts)):
            whole[text.translate(_LOOK_ALIKES)].append(token)
            for end in range(1, len(text) * text.isalpha()):
                begun[text[:end]].append(token)

        def edges() -> Iterator[tuple[tuple[int, int], int]]:
            for spelling in weights:
                for cut, rest in ((cut, spelling[cut:].lower()) for cut in range(len(spelling))):
                    for token in whole.get(rest, []) + begun.get(rest, []) * (spelling.lower() in stems):
                        # A number is no word in disguise.
                        if cut or (texts[token].isalpha() and texts[token][0] == spelling[0]):
                            yield (nodes[spelling[:cut]], token), nodes[spelling]

        trie, tokens = dict(sorted(edges())), torch.tensor(list(map(alone, pieces, texts, strict=True)))
        ahead = [0.0, 0.0] + [
            weight if one.islower() or one.lower() in stems else min(weight, NAME)
            for one, weight in weights.items()
        ]
        finishing: list[list[tuple[int, float]]] = [[] for _ in ahead]
        for (node, token), target in trie.items():
            if ahead[target] > ahead[node]:
                finishing[node].append((token, ahead[target]))
        openers = weight[tokens[:, 1]].nonzero()[:, 0]
        offers, firsts = [(token, ahead[tokens[token, 1]]) for token in openers.tolist()], []
        for own in finishing:
            firsts.append((len(offers), len(offers) + len(own[:MOST_ENDINGS])))
            offers += [*sorted(own, key=lambda offer: -offer[1])[:MOST_ENDINGS], (0, 0.0)]
        return cls(
            tokens,
            # A last edge that nothing matches keeps every search in range.
            torch.tensor([node * len(pieces) + token for node, token in trie] + [2**62]),
            torch.tensor([*trie.values(), UNLISTED]),
            torch.tensor([UNSEEN, UNSEEN, *(JOINS if one.lower() in stems else UNSEEN for one in weights)]),
            weight,
            openers,
            torch.tensor([token for token, _ in offers]),
            torch.tensor([weight for _, weight in offers]),
            torch.tensor(firsts),
        )
