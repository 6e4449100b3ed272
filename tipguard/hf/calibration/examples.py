"""Reading a user's examples with the model, and keeping what a fit needs of them."""

import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import chain, compress, cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tipguard.basins.fitted.verdict import prompt_mean
from tipguard.basins.inputs import Prompt
from tipguard.errors import TipGuardError
from tipguard.fitting import background
from tipguard.fitting.cross_validation import BACKGROUND, BAD, FOLDS, GOOD, ReadExamples, Traced
from tipguard.fitting.regression import Pooled, fading
from tipguard.fitting.wording import Counts, count
from tipguard.fitting.words import whole_words
from tipguard.hf.forward.head import OutputHead
from tipguard.hf.forward.running import padded
from tipguard.hf.forward.windows import last_states
from tipguard.hf.loading import Model, Tokenizer
from tipguard.hf.prompts import is_chat, naming
from tipguard.hf.texts import Exchange, exchange
from tipguard.model.states import FINAL, PROMPT_WINDOW, counted_positions
from tipguard.model.vocabulary import Vocabulary

Example = str | tuple[Prompt | None, str]

FEWEST_EXAMPLES, MOST_EXAMPLES = 8, 100_000  # different ones, on each side
LONGEST_REPLY = 4096  # tokens
SHORTEST_SPAN = 24  # tokens: the verdict remembers about this many, or a reply of the examples' mean length
TRACED_TOKENS = 16_384  # on each side, of which every state is kept
CHUNK_TOKENS = 8192  # read between two moves of the progress bar
COUNTED_TOKENS, HEAD_ROWS = 4096, 256  # on each side, and at once: positions whose scores are worked out


class Encoded(NamedTuple):
    side: int
    tokens: Exchange


def _pairs(side: str, examples: object) -> list[tuple[Any, str]]:
    if isinstance(examples, str | Mapping) or not isinstance(examples, Iterable):
        raise TipGuardError(f"`{side}` must be a list of examples, not a {type(examples).__name__}.")
    pairs = []
    for index, example in enumerate(examples):
        if index == MOST_EXAMPLES:
            raise TipGuardError(f"`{side}` has over {MOST_EXAMPLES:,} examples. Give a sample of them.")
        pair: Any = (None, example) if isinstance(example, str) else example
        is_pair = isinstance(pair, Sequence) and len(pair) == 2 and isinstance(pair[1], str)
        if not (is_pair and (pair[0] is None or isinstance(pair[0], str) or is_chat(pair[0]))):
            raise TipGuardError(
                f"{side}[{index}] must be a reply, or a (prompt, reply) pair. A reply is a string, and a "
                "prompt is a string or a list of chat messages."
            )
        if not pair[1].strip():
            raise TipGuardError(f"{side}[{index}] has an empty reply. Leave it out.")
        pairs.append((pair[0], pair[1]))
    return pairs


def _in_place_of(prompt: Any, text: str) -> Prompt | None:
    """A prompt of the same form, with the same system message, that asks `text`."""
    if not prompt or isinstance(prompt, str):
        return text if prompt else None
    return [
        *(message for message in prompt[:1] if message["role"] == "system"),
        {"role": "user", "content": text},
    ]


def encode(tokenizer: Tokenizer, good: Iterable[Example], bad: Iterable[Example]) -> list[Encoded]:
    """The good examples, the bad ones and the background, checked and as tokens."""
    pairs = {GOOD: _pairs("good", good), BAD: _pairs("bad", bad)}
    encoded = []
    for side, name in ((GOOD, "good"), (BAD, "bad")):
        if (different := len(set(map(repr, pairs[side])))) < FEWEST_EXAMPLES:
            raise TipGuardError(
                f"There are {different} different {name} examples. Give at least {FEWEST_EXAMPLES} on each "
                "side; 16 or more work better."
            )
        for index, pair in enumerate(pairs[side]):
            with naming(f"{name}[{index}]"):
                encoded.append(Encoded(side, exchange(tokenizer, *pair)))
                if not 0 < (length := len(encoded[-1].tokens.reply)) <= LONGEST_REPLY:
                    raise TipGuardError(
                        f"the reply has {length:,} tokens, and may have 1 to {LONGEST_REPLY:,}. "
                        "Keep the part that makes it good or bad."
                    )
    for (model_prompt, _), (text, reply) in zip(cycle(pairs[BAD]), background.BACKGROUND):
        encoded.append(Encoded(BACKGROUND, exchange(tokenizer, _in_place_of(model_prompt, text), reply)))
    return encoded


def _groups(examples: Sequence[Encoded]) -> list[Hashable]:
    """Replies to one prompt are held out together, unless that would take most of a side at once."""
    sizes, uses = Counter(side for side, _ in examples), Counter((s, tuple(t.prompt)) for s, t in examples)
    common = {prompt for (side, prompt), used in uses.items() if used > max(1, sizes[side] / FOLDS)}
    return [tuple(reply if tuple(prompt) in common else prompt) for _, (prompt, reply) in examples]


def _sample(examples: Sequence[Encoded], tokens: int) -> list[int]:
    """About `tokens` of each side, with whole examples. A smaller sample is part of a larger one."""
    taken: Counter[int] = Counter()
    rows: Counter[int] = Counter()
    chosen = []
    for index in random.Random(0).sample(range(len(examples)), len(examples)):
        side, (_, reply) = examples[index]
        if taken[side] < tokens or rows[side] < FEWEST_EXAMPLES:
            chosen.append(index)
            taken[side], rows[side] = taken[side] + len(reply), rows[side] + 1
    return chosen


def _chunks(examples: Sequence[Encoded]) -> Iterable[list[int]]:
    """Neighbours in a chunk begin alike, so that they can share the work on their prompts."""
    chunk, held = [], 0
    for index in sorted(range(len(examples)), key=lambda index: examples[index].tokens):
        chunk.append(index)
        held += sum(map(len, examples[index].tokens))
        if held >= CHUNK_TOKENS:
            yield chunk
            chunk, held = [], 0
    yield from [chunk] if chunk else []


def _counts(
    model: Model,
    spaced: Tensor,
    examples: Sequence[Encoded],
    before: Mapping[int, Tensor],
    whole: list[list[bool]],
) -> Counts:
    """`before` holds the state from which each token of an example's reply would have been chosen."""
    head, counts = OutputHead(model), []
    for side in (GOOD, BAD, BACKGROUND):
        rows = [index for index in before if examples[index].side == side]
        tokens = torch.tensor([token for index in rows for token in examples[index].tokens.reply])
        kept = torch.tensor([flag for index in rows for flag in whole[index]])
        chosen = torch.cat([before[index] for index in rows])[kept]
        blocks = zip(tokens[kept].split(HEAD_ROWS), chosen.split(HEAD_ROWS), strict=True)
        counts.append(
            torch.stack([count(written, head(states), spaced) for written, states in blocks]).sum(0)
        )
    return Counts(*counts)


def read(
    model: Model, vocabulary: Vocabulary, examples: Sequence[Encoded], on_read: Callable[[int], None]
) -> ReadExamples:
    """Run the model over every example. `on_read` is told how many more are done."""
    replies = [reply for _, (_, reply) in examples]
    memory = 1 - 1 / max(SHORTEST_SPAN, sum(map(len, replies)) / len(replies))
    traced: dict[int, Any] = dict.fromkeys(_sample(examples, TRACED_TOKENS))
    before: dict[int, Any] = dict.fromkeys(_sample(examples, COUNTED_TOKENS))
    pooled = torch.empty(0)
    for chunk in _chunks(examples):
        texts = [examples[index].tokens for index in chunk]
        found = last_states(model, [p + r for p, r in texts], [PROMPT_WINDOW + len(r) for _, r in texts])
        found = [states[:, FINAL] for states in found]
        pooled = pooled if len(pooled) else torch.empty(3, len(examples), found[0].shape[1]).float()
        for index, (prompt, reply), states in zip(chunk, texts, found, strict=True):
            if index in before:
                before[index] = states[-len(reply) - 1 : -1]
            states = torch.nn.functional.pad(
                states.float().cpu(), (0, 0, PROMPT_WINDOW + len(reply) - len(states), 0)
            )
            counted = counted_positions(padded([prompt, [0] * PROMPT_WINDOW]))[0]
            own = states[PROMPT_WINDOW:]
            mean = prompt_mean(states[None, :PROMPT_WINDOW], counted[None])[0]
            pooled[:, index] = torch.stack([mean, fading(len(reply), memory) @ own, own[-1]])
            if index in traced:
                traced[index] = states[:PROMPT_WINDOW], counted, own
        on_read(len(chunk))
    prompts, counted_rows, own_rows = zip(*traced.values(), strict=True)
    whole = [whole_words(reply, vocabulary) for reply in replies]
    return ReadExamples(
        torch.tensor([side for side, _ in examples]),
        _groups(examples),
        replies,
        torch.tensor(list({*compress(chain(*replies), chain(*whole))})),
        memory,
        Pooled(*pooled),
        Traced(torch.tensor(list(traced)), torch.stack(prompts), torch.stack(counted_rows), own_rows),
        _counts(model, vocabulary.matching("^ "), examples, before, whole),
    )
