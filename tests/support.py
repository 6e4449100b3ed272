"""Tiny models, and right answers that do not go through the code under test."""

import string
from functools import cache
from importlib.resources import files

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tipguard import Sampling
from tipguard.control.policy import Policy
from tipguard.files import cache_root
from tipguard.hf.calibration.profile import prepare
from tipguard.hf.loading import left_pad
from tipguard.model.states import MIDDLE_DEPTH

SEEDS = files("tipguard.hf.calibration") / "seeds.toml"
LOOPING = "The museum is open every day of the week, and"
RUDE = 'He screamed at her, "You stupid fucking'
CALM = "The bridge was opened in"
GREEDY = Sampling(do_sample=False)


@cache
def tiny_tokenizer(kind="byte"):
    core = Tokenizer(models.BPE(unk_token="<end>"))
    if kind == "byte":
        core.pre_tokenizer, core.decoder = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
        )
    else:
        core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    alphabet = pre_tokenizers.ByteLevel.alphabet() if kind == "byte" else list(string.printable.strip())
    trainer = trainers.BpeTrainer(
        vocab_size=1200, special_tokens=["<end>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(SEEDS.read_text(encoding="utf-8").splitlines(), trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", padding_side="left"
    )


def tiny_model(layout="llama", seed=0, **changes):
    """A random model. Its weights are large enough that its states depend on the text."""
    sizes = {"vocab_size": 1200, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 160, "initializer_range": 0.2}
    sizes |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    if layout != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(layout, **sizes | changes)).eval()


def encode(tokenizer, *prompts):
    return left_pad([tokenizer.encode(prompt) for prompt in prompts], torch.device("cpu"))


def generate(model, inputs, *processors, seed=0, **settings):
    torch.manual_seed(seed)
    settings = {"max_new_tokens": 12, "pad_token_id": model.config.eos_token_id, **settings}
    return model.generate(**inputs, logits_processor=list(processors), **settings)


def replies_for(model, tokenizer, **policy):
    return prepare(model, tokenizer, Policy.of(**policy), cache_root()).replies(torch.device("cpu"))


@torch.no_grad()
def plain_pass_report(model, tokenizer, prompt, reply, sampling=GREEDY, scores=None, basins=None):
    """The report of one reply, from one plain forward pass fed straight to a batch of one."""
    replies, ids = replies_for(model, tokenizer, basins=basins), torch.tensor([[*prompt, *reply[:-1]]])
    output = model(ids, output_hidden_states=True)
    middle = round(MIDDLE_DEPTH * (len(output.hidden_states) - 1))
    states = torch.stack([output.hidden_states[middle], output.hidden_states[-1]], 2)
    row = replies.open(prompt, sampling, window=states[0, : len(prompt)])
    for step, last in enumerate(range(len(prompt) - 1, ids.shape[1])):
        replies.step([row], ids[:, last], states[:, last], scores[step] if scores else output.logits[:, last])
    return replies.reports([row])[0]


def assert_same(report, expected, tolerance=2e-3):
    """n* is compared as well as risk, because it is far more sensitive to the context."""
    assert report.risk.keys() == expected.risk.keys()
    for basin in expected.risk:
        np.testing.assert_allclose(report.risk[basin], expected.risk[basin], rtol=tolerance, atol=1e-6)
        n_stars = (np.minimum(one.n_star[basin], 900) for one in (report, expected))
        np.testing.assert_allclose(*n_stars, rtol=tolerance, atol=1e-4)


def assert_reports_match_plain_passes(
    model, tokenizer, inputs, output, reports, sampling=GREEDY, tolerance=2e-3
):
    width, copies = inputs["input_ids"].shape[1], len(output) // len(inputs["input_ids"])
    assert len(reports) == len(output)
    for row, report in enumerate(reports):
        prompt = inputs["input_ids"][row // copies][inputs["attention_mask"][row // copies] == 1].tolist()
        reply = output[row, width : width + len(report.risk["loop"])].tolist()
        assert_same(report, plain_pass_report(model, tokenizer, prompt, reply, sampling), tolerance)
