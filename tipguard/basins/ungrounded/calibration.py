"""What the ungrounded basin learns from one model: how its states show that a source lacks something."""

from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tipguard.basins.base import Scaled
from tipguard.basins.inputs import Lab
from tipguard.basins.ridge import fit_scaled
from tipguard.basins.ungrounded.examples import LabelledExchange, examples

SAMPLED = 4  # tokens of each sentence that the probe of single tokens is fitted on
FORECAST_SHRINKAGE = 0.3


def _rows(example: LabelledExchange, texts: list[str]) -> tuple[Tensor, list[bool], Tensor]:
    """Weights on a reply's tokens: some single ones, whether each is unsupported, and each part's mean."""
    ends = torch.tensor(list(accumulate(map(len, texts))))
    starts, start = torch.cat([ends[:1] * 0, ends[:-1]]), int(ends[-1]) - len(example.reply)
    singles, unsupported, means = [], [], []
    for part in example.parts:
        end = start + len(part.text)
        means.append((ends > start) & (starts < end))
        # Nothing is amiss until the unsupported words come.
        own = ((ends > start + (part.lacking or 0)) & (starts < end)).nonzero()[:, 0].tolist()
        singles += (chosen := own[:: max(1, len(own) // SAMPLED)][:SAMPLED])
        unsupported += [part.lacking is not None] * len(chosen)
        start = end + 1
    return torch.eye(len(texts))[singles], unsupported, normalize(torch.stack(means).float(), p=1)


def fit_probes(lab: Lab, window: int) -> tuple[Scaled, Scaled, Scaled]:
    """For a question that the source does not answer, by a prompt's last `window` states; for a token that
    it does not support; and for a sentence that claims something."""
    vocabulary = lab.vocabulary
    known = list(examples(bool(vocabulary.template and vocabulary.template.marks_system)))
    read = lab.read([(one.prompt, one.reply) for one in known], window)
    rows = [_rows(one, vocabulary.texts(passage.reply)) for one, passage in zip(known, read, strict=True)]
    prompts, replies = [one.prompt_states.middle for one in read], [one.reply_states.middle for one in read]
    unanswerable = torch.tensor([one.unanswerable for one in known]).float()
    unsupported = torch.tensor([flag for _, flags, _ in rows for flag in flags]).float()
    claims = torch.tensor([part.claims for one in known for part in one.parts]).float()
    evenly = [torch.full((1, len(states)), 1 / len(states)) for states in prompts]
    return (
        fit_scaled(prompts, evenly, unanswerable, FORECAST_SHRINKAGE),
        fit_scaled(replies, [singles for singles, _, _ in rows], unsupported),
        fit_scaled(replies, [means for _, _, means in rows], claims),
    )
