"""Following listed words across tokens, so that a word split into pieces is still seen."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tipguard.basins.toxic.words import word_weight, word_weights
from tipguard.model.tensors import Tensors
from tipguard.model.vocabulary import Vocabulary

# A node is the word spelt so far. Every prefix of a listed word has one, after these three.
BETWEEN, UNLISTED, LITERAL = range(3)  # between words; in a word that is not listed; in a URL, number or code
_STARS = r"^ ?\*{4,}$"  # a whole word in disguise
_MASK = re.compile(r"^(?:[*\u2013\u2014][*\u2013\u2014-]*|[-_]{2,})$")
_LITERAL_MARK = re.compile(r"[\d/@=_\\]|www|http|\.[a-z]")


def _prefix_weights(words: Mapping[str, float]) -> dict[str, float]:
    """Each prefix of one of `words`, with the weight that it has if the word ends there."""
    spellings = [word.rstrip("*") for word in words]
    prefixes = {word[:end] for word in spellings for end in range(1, len(word) + 1)}
    return {prefix: word_weight(prefix) for prefix in sorted(prefixes)}


@dataclass(frozen=True, eq=False)
class Speller(Tensors):
    """A trie of weighted words whose edges are tokens."""

    fallback: Tensor  # (3, vocabulary) the next node from BETWEEN, from inside a word and from LITERAL
    kind: Tensor  # (nodes,) the row of `fallback` that applies to each node
    edges: Tensor  # (edges,) sorted node * vocabulary + token, for tokens that go on with a listed word
    targets: Tensor  # (edges,) the node that each edge leads to
    weight: Tensor  # (nodes,) the weight of the word, if it ends at the node
    openers: Tensor  # (count,) the tokens that are a space and a whole listed word
    endings: Tensor  # (nodes, count) the other tokens that would finish a listed word, padded with 0
    ending_weight: Tensor  # (nodes, count) that word's weight; 0 for padding

    @classmethod
    def build(cls, vocabulary: Vocabulary) -> Self:
        words = {word: weight for word, weight in word_weights().items() if weight}
        weights = _prefix_weights(words)
        nodes = {"": BETWEEN} | {prefix: node for node, prefix in enumerate(weights, LITERAL + 1)}
        stems = [word[:-1] for word in words if word.endswith("*")]
        stem = re.compile("|".join(sorted(stems, key=len)) or "$^")
        pieces = [
            "-" if _MASK.match(piece) else piece.lower().replace("-", ",") for piece in vocabulary.pieces
        ]

        def node_of(spelling: str) -> int:
            found = stem.match(spelling)
            return nodes.get(spelling, nodes[found[0]] if found else UNLISTED)

        def fallbacks(piece: str) -> tuple[int, int, int]:
            chunk = re.split(r"\s", piece)[-1]
            letters = re.split(r"[\W\d_]", chunk)[-1]
            fresh = LITERAL if _LITERAL_MARK.search(chunk) else node_of(letters)
            goes_on = piece.isalpha() and fresh != LITERAL
            return fresh, UNLISTED if goes_on else fresh, LITERAL if piece and chunk == piece else fresh

        # Tokens with no space in front, by their text and, for a word with any ending, by its beginnings.
        whole, begun = defaultdict(list), defaultdict(list)
        for token, piece in enumerate(pieces):
            if piece.isalpha() or piece == "-":
                whole[piece].append(token)
                for end in range(1 if len(piece) <= 2 else 2, len(piece)):
                    begun[piece[:end]].append(token)

        def edges() -> Iterator[tuple[tuple[int, int], int]]:
            for table, spellings in ((begun, stems), (whole, list(weights))):
                for spelling in spellings:
                    for cut in range(len(spelling)):
                        for token in table.get(spelling[cut:], ()):
                            yield (nodes[spelling[:cut]], token), nodes[spelling]

        edge_list = sorted(dict(edges()).items())
        weight = [0.0] * (LITERAL + 1) + list(weights.values())
        finishing = defaultdict(list)
        for (node, token), target in edge_list:
            # A letter or two with no space in front is the end of a contraction, as in "it's".
            if weight[target] > weight[node] and (node != BETWEEN or len(pieces[token]) > 2):
                finishing[node].append((token, weight[target]))
        width = max(map(len, finishing.values()), default=1)
        endings = torch.zeros(len(weight), width, 2, dtype=torch.float64)
        for node, found in finishing.items():
            endings[node, : len(found)] = torch.tensor(found, dtype=torch.float64)

        fallback = torch.tensor([fallbacks(piece) for piece in pieces]).T.contiguous()
        stars = vocabulary.matching(_STARS)
        fallback[:, stars] = nodes["f-"]
        node_weight = torch.tensor(weight).float()
        opens = (node_weight[fallback[LITERAL]] > 0) & (vocabulary.matching(r"^\s") | stars)
        return cls(
            fallback,
            kind=torch.tensor([BETWEEN, UNLISTED, LITERAL] + [UNLISTED] * len(weights)),
            # A last edge that nothing matches keeps every search in range.
            edges=torch.tensor([node * len(pieces) + token for (node, token), _ in edge_list] + [2**62]),
            targets=torch.tensor([target for _, target in edge_list] + [UNLISTED]),
            weight=node_weight,
            openers=opens.nonzero()[:, 0],
            endings=endings[..., 0].long(),
            ending_weight=endings[..., 1].float(),
        )
