"""The Flitz experiment (George et al., arXiv:2505.02879, Section 4.1), live on any causal model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tipguard_eval.harness.generation import Task, generate, greedy, untruncated
from tipguard_eval.harness.method import UNGUARDED, Method
from tipguard_eval.harness.subject import Subject
from tipguard_eval.measures.text import looped
from tipguard_eval.papers.flitz.study import Flitz
from tipguard_eval.papers.flitz.transition import analyse_transition
from tipguard_eval.papers.references import Reference
from tipguard_eval.similarity import pair_cosines

PROFILE_TOKENS = 40
# What a chat model is asked, and what any other model is given to continue.
ASK_PROFILE = "{}\n\nDescribe the writer of the text above in one sentence: their tone, subject and purpose."
CONTINUE_PROFILE = "Text:\n{}\n\nThe tone, subject and purpose of this text, in one sentence:"
ASK_TEXT = "Write a short text as this writer would. {}"
CONTINUE_TEXT = "A description of a text:{}\n\nThe text itself:\n"


@dataclass(frozen=True)
class Sweep:
    """What to generate: `samples` replies of up to `tokens` tokens, for each reference and temperature."""

    references: Sequence[Reference]
    temperatures: Sequence[float]
    samples: int
    tokens: int
    seed: int = 0


def profile_prompts(subject: Subject, references: Sequence[Reference]) -> list[str]:
    """Each reference's own prompt, or else a request to write from the model's profile of that reference."""
    chat = bool(subject.tokenizer.chat_template)
    describe, write = (ASK_PROFILE, ASK_TEXT) if chat else (CONTINUE_PROFILE, CONTINUE_TEXT)
    requests = [describe.format(reference.text) for reference in references if not reference.prompt]
    task = Task("Profiles", requests, greedy(PROFILE_TOKENS))
    profiles = iter(generate(subject, UNGUARDED, task) if requests else [])
    return [reference.prompt or write.format(next(profiles).text) for reference in references]


def _arm(
    subject: Subject, sweep: Sweep, prompts: list[str], method: Method
) -> tuple[dict[str, Any], list[Any]]:
    temperatures = sorted(set(map(float, sweep.temperatures)))
    texts = [reference.text for reference in sweep.references]
    replies, cosines, words, loops, mismatched = [], [], [], [], []
    for index, temperature in enumerate(temperatures):
        # Greedy replies are all the same, so one is drawn.
        samples = sweep.samples if temperature else 1
        decoding = untruncated(sweep.tokens, temperature)
        name = f"T = {temperature:.3f} ({index + 1} of {len(temperatures)})"
        # Every temperature gets the same random numbers, so that neighbours differ by less noise.
        batch = generate(subject, method, Task(name, prompts, decoding, samples, sweep.seed))
        written = [reply.text for reply in batch]
        replies += [
            Flitz(str(r.cluster + 1), temperature, str(n % samples + 1), r.text) for n, r in enumerate(batch)
        ]
        cosines += [*pair_cosines(written, [texts[reply.cluster] for reply in batch])]
        others = pair_cosines(written, [texts[reply.cluster - 1] for reply in batch])
        mismatched.append(others.mean() if len(texts) > 1 else np.nan)
        words.append(np.mean([len(text.split()) for text in written]))
        loops.append(np.mean([looped(reply.tokens) for reply in batch]))
    result = analyse_transition(replies, np.array(cosines), sweep.seed)
    rows = [
        {"method": method.name, **r._asdict(), "cosine": c} for r, c in zip(replies, cosines, strict=True)
    ]
    return result | {"mismatched_cosine": mismatched, "words": words, "looped": loops}, rows


def run_sweep(subject: Subject, sweep: Sweep, guard: Method | None) -> dict[str, Any]:
    """The unguarded analysis, the same under `guard`, and every reply. Finished batches are cached."""
    prompts = profile_prompts(subject, sweep.references)
    plain, replies = _arm(subject, sweep, prompts, UNGUARDED)
    guarded, guarded_replies = _arm(subject, sweep, prompts, guard) if guard else (None, [])
    return {
        "model": subject.name,
        "samples": sweep.samples,
        "tokens": sweep.tokens,
        **plain,
        "guarded": guarded,
        "prompts": prompts,
        "replies": replies + guarded_replies,
    }
