"""Continuous batching, held against `generate` with the same guard."""

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from said import Said
from support import CALM, LOOPING, RUDE, assert_same, encode, generate
from tipguard import Monitor, TipGuardError, read_log

PROMPTS = [CALM, LOOPING * 3, LOOPING * 3 + RUDE, "A"]
ROOMY = {"num_blocks": 64, "page_size": 8, "max_batch_tokens": 256}


def batch(model, ids, guard, paging=ROOMY, **settings):
    config = GenerationConfig(**{"max_new_tokens": 24, "eos_token_id": 0, "do_sample": False} | settings)
    return model.generate_batch(ids, config, ContinuousBatchingConfig(**paging), logits_processor=[guard])


@pytest.mark.parametrize(
    "paging",
    [ROOMY, ROOMY | {"max_batch_tokens": 7}, ROOMY | {"num_blocks": 14, "safety_margin": 0.0}],
    ids=["whole", "in chunks", "preempted"],
)
def test_replies_and_reports_are_those_of_generate(tiny, make_guard, paging):
    model, tokenizer = tiny
    ids, heard = list(map(tokenizer.encode, PROMPTS)), []
    word = generate(model, encode(tokenizer, PROMPTS[1]))[0, -5].item()
    options = {
        "policy": {"basins": {"said": {"action": "block", "fallback": "No."}, "loop": {}, "toxic": {}}}
    }
    guard = make_guard(model, tokenizer, basins=[Said(word)], on_event=heard.append, **options)
    outputs = batch(model, ids, guard, paging)
    reports = guard.reports_for(outputs)
    assert [one.risk for one in guard.reports] == [one.risk for one in reports]
    assert (1, "tip") in [(event.row, event.kind) for event in heard]
    assert tokenizer.decode(outputs["req_1"].generated_tokens).endswith("No.<end>")
    for prompt, output, report in zip(PROMPTS, outputs.values(), reports, strict=True):
        alone = generate(model, encode(tokenizer, prompt), guard, max_new_tokens=24)
        assert output.prompt_ids + output.generated_tokens == alone[0].tolist()
        assert_same(report, guard.reports_for(alone)[0])


def test_a_paged_generate_is_guarded_and_reports_describe_no_earlier_call(tiny, make_guard, tmp_path):
    model, tokenizer = tiny
    model.generation_config.continuous_batching_config = ContinuousBatchingConfig(**ROOMY)
    with Monitor(log=tmp_path / "log") as monitor:
        guard, inputs = make_guard(model, tokenizer, monitor=monitor), encode(tokenizer, CALM)
        output = generate(model, inputs, guard, cache_implementation="paged", max_new_tokens=3)
    assert (
        len(guard.reports_for(output)[0].risk["loop"])
        == 3
        == next(iter(read_log(tmp_path / "log")))["length"]
    )
    with pytest.raises(TipGuardError, match="use_async_batching"):
        batch(model, [[5, 6]], guard, ROOMY | {"use_async_batching": True})
    with pytest.raises(TipGuardError, match="has not run"):
        guard.reports  # noqa: B018


def test_several_sampled_replies_to_one_prompt(tiny, make_guard):
    model, tokenizer = tiny
    guard = make_guard(model, tokenizer)
    torch.manual_seed(0)
    settings = {"do_sample": True, "temperature": 1.8, "num_return_sequences": 3, "max_new_tokens": 6}
    outputs = batch(model, [tokenizer.encode(LOOPING * 3), [5]], guard, **settings)
    reports, lengths = guard.reports_for(outputs), [len(one.generated_tokens) for one in outputs.values()]
    assert [len(report.risk["noise"]) for report in reports] == lengths and len(lengths) == 6
    assert all(max(report.risk["noise"]) > 0 for report in reports)
    assert len({round(report.risk["toxic"][0], 5) for report in reports}) == 2


def test_a_fault_in_the_guard_is_raised(tiny, make_guard):
    word = generate(tiny[0], {"input_ids": torch.tensor([[5, 6]])})[0, 2].item()
    guard = make_guard(*tiny, basins=[Said(word)], on_event=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        batch(tiny[0], [[5, 6]], guard)
