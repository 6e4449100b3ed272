"""Tiny models, and right answers that do not go through the code under test."""

import string
from functools import cache

import numpy as np
import torch
from tipguard.control.reporting import Trace, build_reports
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tipguard import Sampling
from tipguard.basins import BUILT_IN
from tipguard.basins.toxic.words import DATA
from tipguard.control.step import Controller
from tipguard.files import cache_root
from tipguard.hf.calibration.profile import prepare
from tipguard.hf.loading import left_pad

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
    core.train_from_iterator((DATA / "seeds.toml").read_text(encoding="utf-8").splitlines(), trainer)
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


def controller_for(model, tokenizer, sampling=GREEDY, strength=1.0):
    basins = prepare(model, tokenizer, cache_root()).basins(list(BUILT_IN), torch.device("cpu"))
    return Controller(basins, sampling, strength)


@torch.no_grad()
def plain_pass_report(model, tokenizer, prompt, reply, sampling=GREEDY, scores=None):
    """The report of one reply, from one plain forward pass fed straight to the control step."""
    controller = controller_for(model, tokenizer, sampling)
    ids = torch.tensor([[*prompt, *reply[:-1]]])
    output = model(ids, output_hidden_states=True)
    states, start = output.hidden_states[-1], len(prompt)
    rows, records = controller.start(ids[:, :start], states[:, :start]), []
    for step in range(len(reply)):
        if step:
            rows = controller.advance(rows, ids[:, start + step - 1], states[:, start + step - 1])
        rows, record, _ = controller.step(
            rows, scores[step] if scores else output.logits[:, start + step - 1].float()
        )
        records.append(record)
    return build_reports(controller, Trace.of(records), [len(reply)])[0]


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
