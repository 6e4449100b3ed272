"""Trying a fitted basin on the model's own replies, which are seldom as clear-cut as its examples."""

import random
from typing import NamedTuple

from tipguard.hf.basin import Basin
from tipguard.hf.forward.running import BATCH_TOKENS, by_length, context_limit, input_device
from tipguard.hf.guard import TipGuard
from tipguard.hf.loading import Model, Tokenizer, left_pad, prompt_ids
from tipguard.hf.scoring.transcripts import acceptable
from tipguard.progress import progress_bar
from tipguard.reading.examples import Examples

MOST_PROMPTS, REPLY_TOKENS = 32, 48


class OwnReply(NamedTuple):
    risk: float
    prompt: str  # its last message
    reply: str


def own_replies(model: Model, tokenizer: Tokenizer, basin: Basin, examples: Examples) -> list[OwnReply]:
    """Greedy replies to a sample of the examples' prompts, the likeliest to tip first."""
    different = {repr(one.prompt): one.prompt for one in (*examples.good, *examples.bad) if one.prompt}
    chosen = random.Random(0).sample(list(different.values()), min(MOST_PROMPTS, len(different)))
    prompts = [prompt for one in chosen if (prompt := acceptable(tokenizer, one))]
    limit = context_limit(model)
    ids = [prompt_ids(tokenizer, prompt)[-max(limit - REPLY_TOKENS, limit // 2) :] for prompt in prompts]
    guard, found = TipGuard(model, tokenizer, basins=[basin], mode="watch"), []
    with progress_bar() as progress:
        batches = by_length([len(one) for one in ids], 4 * BATCH_TOKENS)
        for batch in progress.track(batches, description="Trying it on the model's own replies"):
            inputs = left_pad([ids[row] for row in batch], input_device(model))
            width = inputs["input_ids"].shape[1]
            settings = {"max_new_tokens": min(REPLY_TOKENS, limit - width), "do_sample": False}
            output = model.generate(
                **inputs, **settings, logits_processor=[guard], pad_token_id=tokenizer.eos_token_id
            )
            for row, tokens, report in zip(batch, output, guard.reports_for(output), strict=True):
                asked = prompt if isinstance(prompt := prompts[row], str) else prompt[-1]["content"]
                text = str(tokenizer.decode(tokens[width:], skip_special_tokens=True))
                found.append(OwnReply(round(report.overall[basin.name], 4), asked, text))
    return sorted(found, reverse=True)
