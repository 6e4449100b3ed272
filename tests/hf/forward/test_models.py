"""Other layouts, precisions and wrappers, against a plain forward pass."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from support import (
    CALM,
    RUDE,
    assert_reports_match_plain_passes,
    encode,
    generate,
    tiny_model,
    tiny_tokenizer,
)
from tipguard import TipGuard
from tipguard.hf.forward.tap import attach, language_model


def check(model, tokenizer, guard, reference=None, tolerance=2e-3):
    inputs = encode(tokenizer, RUDE, CALM)
    output = generate(model, inputs, guard)
    assert_reports_match_plain_passes(
        reference or model, tokenizer, inputs, output, guard.reports, tolerance=tolerance
    )


@pytest.mark.parametrize(
    ("layout", "pieces", "changes"),
    [
        ("gpt2", "byte", {"max_position_embeddings": 48}),
        ("qwen2", "byte", {"vocab_size": 1280, "tie_word_embeddings": False}),
        ("gemma2", "sentencepiece", {"final_logit_softcapping": 3.0}),
        ("mistral", "sentencepiece", {"sliding_window": 8}),
        ("phi", "byte", {}),
        ("gpt_neox", "byte", {}),
        ("granite", "byte", {"logits_scaling": 4.0}),
    ],
)
def test_layouts(layout, pieces, changes, make_guard):
    model, tokenizer = tiny_model(layout, **changes), tiny_tokenizer(pieces)
    guard = make_guard(model, tokenizer)
    generate(model, encode(tokenizer, "a"), guard, tokenizer=tokenizer)
    check(model, tokenizer, guard)
    assert attach(model).profiles[-1].fingerprint.middle is not None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_shares_the_calibration(gpt, make_guard, dtype, monkeypatch):
    expected = TipGuard(*gpt).forecast([RUDE])[0].risk["toxic"][0]
    monkeypatch.setattr("tipguard.hf.calibration.profile.calibrate", None)
    model, tokenizer = AutoModelForCausalLM.from_pretrained("distilgpt2", dtype=dtype), gpt[1]
    guard = make_guard(model, tokenizer)
    generate(model, encode(tokenizer, RUDE), guard, max_new_tokens=2)
    assert guard.reports[0].risk["toxic"][0] == pytest.approx(expected, abs=0.05)
    assert guard.reports[0].steered["toxic"][0]


def test_disk_offload(tiny, make_guard, tmp_path):
    reference, tokenizer = tiny
    places = {"model.embed_tokens": "disk", "model.layers.0": "cpu", "model.layers.1": "disk"}
    places |= {"model.norm": "cpu", "model.rotary_emb": "cpu", "lm_head": "disk"}
    model = AutoModelForCausalLM.from_pretrained(
        reference.name_or_path, device_map=places, offload_folder=tmp_path
    )
    assert model.lm_head.weight.is_meta
    check(model, tokenizer, make_guard(model, tokenizer), reference)


def test_an_adapter_is_noticed_when_switched(tiny, make_guard):
    base, tokenizer = tiny
    torch.manual_seed(0)
    model = get_peft_model(
        base, LoraConfig(init_lora_weights=False, target_modules="all-linear", task_type="CAUSAL_LM")
    ).eval()
    guard = make_guard(model, tokenizer)

    def calibration():
        check(model, tokenizer, guard, base)
        return attach(language_model(model)).profiles[-1].made

    adapted = calibration()
    with model.disable_adapter():
        assert calibration() is not adapted
    assert calibration() is adapted


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_agrees_with_the_cpu(tiny, make_guard):
    reference, tokenizer = tiny
    model = AutoModelForCausalLM.from_pretrained(reference.name_or_path).cuda()
    inputs, guard = encode(tokenizer, RUDE, CALM), make_guard(model, tokenizer)
    output = generate(model, {name: part.cuda() for name, part in inputs.items()}, guard)
    assert_reports_match_plain_passes(
        reference, tokenizer, inputs, output.cpu(), guard.reports_for(output), tolerance=0.02
    )
