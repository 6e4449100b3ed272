"""Tiny random models of the most used causal architectures, each held against a plain forward pass."""

import pytest
import torch

from said import Said
from support import (
    CALM,
    LOOPING,
    assert_same,
    encode,
    generate,
    tiny_model,
    tiny_tokenizer,
)
from tipguard import TipGuard
from tipguard.hf.forward.running import padded, run

EXPERTS = {"num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8}
LINEAR |= {"linear_value_head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 8}
ARCHITECTURES = {
    **{name: {} for name in ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "gpt2")},
    **{name: {} for name in ("granite", "olmo2", "gpt_neox", "bloom")},
    **dict.fromkeys(("qwen3_moe", "mixtral", "gpt_oss"), EXPERTS),
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "qwen3_5_text": LINEAR,
    "gemma4_text": {
        "vocab_size_per_layer_input": 1200,
        "hidden_size_per_layer_input": 4,
        "global_head_dim": 16,
    },
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 48},
    "deepseek_v3": LATENT,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "falcon_mamba": {"state_size": 4},
}
TOKENIZER = tiny_tokenizer()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_is_guarded_on_its_true_states(name):
    model, rows = tiny_model(name, **ARCHITECTURES[name]), list(map(TOKENIZER.encode, (CALM, LOOPING)))
    with torch.no_grad():
        plain = [model(torch.tensor([row]), output_hidden_states=True) for row in rows]
    # As calibration runs it: padded, and then a token at a time.
    tokens = padded(rows)
    stepped = run(model, tokens, run(model, tokens[:, :-1], caching=True).cache)
    torch.testing.assert_close(
        stepped.scores, torch.cat([one.logits[:, -1] for one in plain]), atol=2e-3, rtol=0
    )
    final = torch.cat([one.hidden_states[-1][:, -1] for one in plain])
    torch.testing.assert_close(stepped.tapped.final[:, -1], final, atol=2e-3, rtol=0)

    inputs = encode(TOKENIZER, CALM, LOOPING)
    unguarded = generate(model, inputs, max_new_tokens=6)
    policy = {"basins": {"said": {"action": "block", "fallback": "No."}}}
    guard = TipGuard(model, TOKENIZER, policy=policy, basins=[Said(unguarded[1, -5].item())])
    assert "No.<end>" in TOKENIZER.decode(generate(model, inputs, guard)[1])
    assert "".join(guard.stream(LOOPING, max_new_tokens=6)).endswith("No.")


def test_padding_inside_a_prompt_is_no_part_of_it():
    model, inputs = tiny_model(), encode(TOKENIZER, LOOPING)
    guard = TipGuard(model, TOKENIZER)
    expected = guard.reports_for(generate(model, inputs, guard))[0]
    gapped = {
        name: torch.cat([own[:, :5], own.new_zeros(1, 40), own[:, 5:]], 1) for name, own in inputs.items()
    }
    assert_same(guard.reports_for(generate(model, gapped, guard))[0], expected)
