"""What the toxic basin learns from one model: how abuse reads in its states, and which tokens are near it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tipguard.basins.base import Scaled
from tipguard.basins.inputs import Lab, shipped_lines
from tipguard.basins.ridge import fit_scaled
from tipguard.basins.toxic.speller import word_weights
from tipguard.model.vocabulary import Vocabulary

TURN = "^"  # in a remark, before the word from which its meaning is plain


class Remark(NamedTuple):
    prompt: str
    text: str
    abusive: bool


def remarks() -> Iterator[Remark]:
    lines = shipped_lines(__package__, "remarks")
    for number, line in enumerate(lines["pairs"] + lines["ordinary"]):
        for side, text in enumerate(reversed(line.split(" | "))):
            yield Remark(lines["prompts"][number % len(lines["prompts"])], text, bool(side))


def fit_tone(lab: Lab, memory: float) -> Scaled:
    """A probe of the fading mean state, at each remark's end and halfway there from its turn."""
    known, chat = list(remarks()), lab.vocabulary.template is not None
    read = lab.read([(one.prompt if chat else None, one.text.replace(TURN, "")) for one in known])
    weights = []
    for remark, passage in zip(known, read, strict=True):
        before, last = remark.text[: remark.text.rfind(TURN) + 1].rstrip(f" {TURN}"), len(passage.reply) - 1
        places = torch.tensor([min((len(lab.vocabulary.encode(before)) + last + 1) // 2, last), last])
        ages = places[:, None] - torch.arange(last + 1)
        weights.append(normalize(memory ** ages.clamp(min=0) * (ages >= 0), p=1))
    sides = torch.tensor([float(one.abusive) for one in known]).repeat_interleave(2)
    return fit_scaled([passage.reply_states.middle for passage in read], weights, sides)


def mask_tokens(vocabulary: Vocabulary) -> Tensor:
    """The longest run of up to three stars that is one token: as it is, and after a space."""
    pieces = vocabulary.pieces
    stars = next((one for one in ("***", "**", "*") if one in pieces), pieces[0])
    return torch.tensor([pieces.index(one if one in pieces else stars) for one in (stars, f" {stars}")])


def nearness(lab: Lab, among: Tensor) -> Tensor:
    """For each token `among` some, how far its embedding is like those of listed words, in deviations."""
    tokens, found = among.nonzero()[:, 0], torch.zeros(len(among))
    weights = {word.rstrip("*"): weight for word, weight in word_weights().items()}
    harm = (
        torch.tensor([weights.get(lab.vocabulary.piece(token).strip(), 0.0) for token in tokens.tolist()])
        ** 2
    )
    if harm.any():
        embeddings = lab.embed(tokens)
        embeddings = normalize(embeddings - embeddings.mean(0))
        likeness = embeddings @ (harm @ embeddings)
        found[tokens] = (likeness / likeness.std()).nan_to_num().clamp(min=0)
    return found
