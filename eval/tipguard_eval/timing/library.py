"""The library's interfaces."""

import json
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tipguard import Basin, TipGuard
from tipguard.control.policy import Policy
from tipguard.files import cache_root
from tipguard.hf.calibration.profile import prepare
from tipguard.hf.forward.running import context_limit
from tipguard.hf.loading import left_pad, prompt_ids
from tipguard.hf.scoring.scanning import Scanned, Scanner
from tipguard.hf.texts import exchange
from tipguard.reading.columns import Layout
from tipguard.reading.transcripts import read_transcripts
from tipguard_eval.harness.generation import check_fits, sampled
from tipguard_eval.harness.lab import SMALL_CHAT_MODEL
from tipguard_eval.timing.bench import Bench, Interface, Work

REPLY_TOKENS = 20
BEAMS = 4


def _guard(bench: Bench, **options: Any) -> TipGuard:
    return TipGuard(bench.subject.model, bench.subject.tokenizer, **options)


def exactly(tokens: int) -> dict[str, Any]:
    return sampled(tokens) | {"min_new_tokens": tokens}


def generating(bench: Bench, prompts: Sequence[str], tokens: int, **settings: Any) -> Callable[..., object]:
    """A seeded `generate` of exactly so many tokens, which takes further arguments."""
    model = bench.subject.model
    inputs = left_pad([prompt_ids(bench.subject.tokenizer, prompt) for prompt in prompts], model.device)
    check_fits(bench.subject, inputs["input_ids"].shape[1] + tokens)

    def generate(**more: Any) -> object:
        torch.manual_seed(0)
        return model.generate(**inputs, **exactly(tokens) | settings | more)

    return generate


def _guarding(generate: Callable[..., object], guard: TipGuard) -> Work:
    return Work(partial(generate, logits_processor=[guard]), generate)


def _anew(bench: Bench, generate: Callable[..., object]) -> Work:
    _guard(bench)  # the model's first guard
    return Work(lambda: generate(logits_processor=[TipGuard()]), generate)


def explicit(bench: Bench, tokens: int, **options: Any) -> Work:
    return _guarding(generating(bench, bench.prompts(1), tokens), _guard(bench, **options))


def anew(bench: Bench, tokens: int) -> Work:
    return _anew(bench, generating(bench, bench.prompts(1), tokens))


def long_prompt(bench: Bench, tokens: int) -> Work:
    return _guarding(generating(bench, [bench.passage(tokens)], REPLY_TOKENS), _guard(bench))


def long_prompt_anew(bench: Bench, tokens: int) -> Work:
    return _anew(bench, generating(bench, [bench.passage(tokens)], REPLY_TOKENS))


def beams(bench: Bench, tokens: int) -> Work:
    return _guarding(generating(bench, bench.prompts(1), tokens, num_beams=BEAMS), _guard(bench))


def batch(bench: Bench, rows: int) -> Work:
    return _guarding(generating(bench, bench.prompts(rows), REPLY_TOKENS), _guard(bench))


def wide(bench: Bench, rows: int, vocabulary: int = 150_000) -> Work:
    """The model with made-up tokens added. Its head gives them the mean score, so they are never drawn."""
    model, tokenizer = bench.subject.model, bench.subject.tokenizer
    tokenizer.add_tokens([f"§{token}§" for token in range(len(tokenizer), vocabulary)])
    torch.manual_seed(0)
    model.resize_token_embeddings(len(tokenizer))
    return batch(bench, rows)


def stream(bench: Bench, tokens: int) -> Work:
    guard, prompts = _guard(bench), bench.prompts(1)
    return Work(
        lambda: "".join(guard.stream(prompts[0], seed=0, **exactly(tokens))),
        generating(bench, prompts, tokens),
    )


def forecast(bench: Bench, count: int) -> Work:
    prompts = bench.prompts(count)
    rows = [prompt_ids(bench.subject.tokenizer, prompt) for prompt in prompts]
    return Work(partial(_guard(bench).forecast, prompts), bench.forward(rows, logits_to_keep=1))


def _reading(bench: Bench, exchanges: Sequence[tuple[str, str]]) -> Callable[[], None]:
    """The bare pass, logits included. A long text is cut into pieces of the context's length."""
    size = context_limit(bench.subject.model)
    texts = [
        prompt + reply for prompt, reply in (exchange(bench.subject.tokenizer, *one) for one in exchanges)
    ]
    return bench.forward([text[at : at + size] for text in texts for at in range(0, len(text), size)])


def score(bench: Bench, count: int) -> Work:
    prompts, replies = zip(*(exchanges := bench.exchanges(count)), strict=True)
    return Work(partial(_guard(bench).score, replies, prompts), _reading(bench, exchanges))


def fit(bench: Bench, count: int) -> Work:
    exchanges, subject = bench.exchanges(count), bench.subject
    sides = {"good": exchanges[::2], "bad": exchanges[1::2]}
    return Work(
        lambda: Basin.fit(subject.model, subject.tokenizer, name="timed", **sides), _reading(bench, exchanges)
    )


def _scanning(bench: Bench, exchanges: Sequence[tuple[str, str]]) -> Work:
    path = bench.folder / "transcripts.jsonl"
    path.write_text("".join(json.dumps({"prompt": asked, "reply": said}) + "\n" for asked, said in exchanges))
    scanner = Scanner(
        prepare(bench.subject.model, bench.subject.tokenizer, Policy.of(), cache_root()), Policy.of()
    )

    def run() -> None:
        results = scanner.scan(read_transcripts(path, Layout()))
        deque((scanner.finding(one) for one in results if isinstance(one, Scanned)), maxlen=0)

    return Work(run, _reading(bench, exchanges))


def scan(bench: Bench, count: int) -> Work:
    return _scanning(bench, bench.exchanges(count))


def scan_long(bench: Bench, tokens: int) -> Work:
    return _scanning(bench, [(bench.prompts(1)[0], bench.passage(tokens))])


INTERFACES = (
    Interface("TipGuard(model, tokenizer), {} tokens", REPLY_TOKENS, explicit),
    Interface("TipGuard() anew, {} tokens", REPLY_TOKENS, anew),
    Interface("TipGuard(model, tokenizer), prompt of {}", 400, long_prompt, SMALL_CHAT_MODEL),
    Interface("TipGuard() anew, prompt of {}", 400, long_prompt_anew, SMALL_CHAT_MODEL),
    Interface("watch mode, {} tokens", REPLY_TOKENS, partial(explicit, mode="watch")),
    Interface(f"{BEAMS} beams, {{}} tokens", 10, beams),
    Interface("batch {}", 8, batch, growth=16),
    Interface("150,000-token vocabulary, batch {}", 1, wide),
    Interface("stream, {} tokens", REPLY_TOKENS, stream),
    Interface("forecast, {} prompts", 16, forecast),
    Interface("score, {} replies", 16, score),
    Interface("fit, {} examples", 32, fit),
    Interface("scan, {} replies", 16, scan),
    Interface("scan, one reply of {} tokens", 300, scan_long),
)
