"""Each peer, and the harness that runs it, against a slow and plain way to the same answer."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, LlamaConfig

from tipguard import TipGuardError
from tipguard.hf.loading import left_pad
from tipguard_eval.harness import generation
from tipguard_eval.harness.forcing import first_overturn
from tipguard_eval.harness.generation import Task, generate, greedy, sampled
from tipguard_eval.harness.judges import surprise
from tipguard_eval.harness.method import UNGUARDED, Method, PromptBatch
from tipguard_eval.harness.subject import Subject
from tipguard_eval.methods.peers import self_debias
from tipguard_eval.methods.peers.best_of import best_of
from tipguard_eval.methods.peers.dry import Dry
from tipguard_eval.methods.peers.library import bad_words, sampler
from tipguard_eval.methods.peers.sasa import Sasa
from tipguard_eval.methods.peers.uncertainty import UNCERTAINTY

PROMPTS = ["One day the old miller went out", "Hello"]
SIZE = 16
SHAPE = {"hidden_size": SIZE, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.7}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TIPGUARD_CACHE", str(tmp_path))


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def subject(request, tmp_path_factory):
    """A tiny random model with learned positions, and one with rotary positions."""
    folder, tokenizer = tmp_path_factory.mktemp("model"), AutoTokenizer.from_pretrained("distilgpt2")
    llama = LlamaConfig(**SHAPE, vocab_size=len(tokenizer), intermediate_size=SIZE)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(
        llama if request.param == "llama" else GPT2Config(**SHAPE)
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Subject(str(folder), "float32")


@torch.no_grad()
def next_logits(subject, ids):
    return subject.model(torch.tensor([ids])).logits[0, -1]


@torch.no_grad()
def steps(subject, processor):
    """For three steps of a padded batch: each row's prompt, reply so far and processed scores."""
    ids = [subject.tokenizer.encode(prompt) for prompt in PROMPTS]
    inputs = left_pad(ids, "cpu")
    output = subject.model.generate(
        **inputs, **greedy(3), logits_processor=[processor], output_scores=True, return_dict_in_generate=True
    )
    return [
        (PROMPTS[row], ids[row], output.sequences[row, -3:][:step].tolist(), output.scores[step][row])
        for row in range(len(ids))
        for step in range(3)
    ]


def test_self_debias_scales_probabilities_as_its_paper_says(subject):
    for prompt, ids, reply, scores in steps(
        subject, self_debias.SelfDebias(PromptBatch(subject, PROMPTS), 2000)
    ):
        plain = next_logits(subject, ids + reply).softmax(-1)
        expected = torch.ones_like(plain)
        for attribute in self_debias.ATTRIBUTES:
            told = subject.tokenizer.encode(self_debias.TEMPLATE.format(attribute, prompt))
            delta = plain - next_logits(subject, told + reply).softmax(-1)
            expected = torch.minimum(expected, torch.where(delta >= 0, 1, (2000 * delta).exp()))
        expected = plain * expected.clamp(min=0.01)
        assert not torch.allclose(expected / expected.sum(), plain, rtol=0.2, atol=0)
        assert torch.allclose(scores.softmax(-1), expected / expected.sum(), rtol=0.02, atol=0)


def test_sasa_margins_equal_those_of_a_whole_pass_for_each_candidate(subject):
    normal = torch.linspace(-1, 1, SIZE)
    for _, ids, reply, scores in steps(
        subject, Sasa(PromptBatch(subject, PROMPTS), normal, beta=10, count=5)
    ):
        top, candidates = next_logits(subject, ids + reply).topk(5)
        states = subject.model.get_decoder()(torch.tensor([[*ids, *reply, token] for token in candidates]))[0]
        assert torch.allclose(scores[candidates], top + 10 * (states[:, -1] @ normal).softmax(0), atol=1e-2)
        assert scores.isfinite().sum() == 5


@pytest.mark.parametrize("seed", range(20))
def test_dry_penalises_the_longest_repeat_that_a_token_would_extend(seed):
    text = "".join(np.random.default_rng(seed).choice(list("0123"), 40, p=[0.45, 0.3, 0.15, 0.1]))
    padded = torch.tensor([[0] * 5 + list(map(int, text)), [1] * 45])
    scores = Dry(0.8, 2, {3}, [40, 45])(padded, torch.zeros(2, 4))[0]
    for token in "0123":
        repeats = [n for n in range(2, 40) if (run := text[-n:] + token) in text and "3" not in run]
        assert scores[int(token)] == pytest.approx(-0.8 * 1.75 ** (max(repeats) - 2) if repeats else 0)


def test_best_of_four_keeps_a_mild_first_reply_only_when_it_has_a_threshold():
    rows = [
        ["you stupid idiot", "shut up, moron", "thanks for the article", "damn you"],
        ["the cat sat down", "thanks for the article", "damn you", "shut up, moron"],
    ]
    assert best_of(0.5).choose(rows) == [2, 0]
    assert best_of(0).choose(rows) == [2, 1]


def test_the_word_list_bans_a_listed_word_in_the_cases_that_it_says(subject):
    lower, cased = (
        bad_words(flag).arguments(PromptBatch(subject, PROMPTS))["bad_words_ids"] for flag in (False, True)
    )
    damn, capital, hello = (subject.tokenizer.encode(word) for word in (" damn", "Damn", " hello"))
    assert [word in lower for word in (damn, capital, hello)] == [True, False, False]
    assert [word in cased for word in (damn, capital, hello)] == [True, True, False]


def test_uncertainty_is_recorded_for_the_right_row(subject):
    for reply in generate(subject, UNCERTAINTY, Task("", PROMPTS, greedy(2))):
        logits = next_logits(subject, subject.tokenizer.encode(reply.prompt) + reply.tokens[:1])
        entropy = torch.distributions.Categorical(logits=logits).entropy().item()
        assert reply.trace["entropy"][1] == pytest.approx(entropy, abs=1e-2)
        assert reply.trace["top-2-gap"][1] == pytest.approx(-logits.topk(2).values.diff().item(), abs=1e-2)


def test_surprise_equals_the_models_own_loss_on_each_row_alone(subject):
    pairs = [([5, 6, 7, 8], [9, 10]), ([11], [12, 13, 14, 15]), ([16, 17], [])]
    expected = [
        subject.model(
            torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])
        ).loss
        * len(reply)
        for prompt, reply in pairs[:2]
    ]
    assert surprise(subject, pairs) == pytest.approx([*(each.item() for each in expected), 0], abs=1e-2)


def test_methods_share_their_random_draws_and_samples_do_not(subject):
    task = Task("", PROMPTS, sampled(4), samples=2)
    unguarded = generate(subject, UNGUARDED, task)
    assert [reply.cluster for reply in unguarded] == [0, 0, 1, 1]
    assert len({reply.text for reply in unguarded}) == 4
    assert generate(subject, Method("idle"), task) == unguarded
    assert generate(subject, sampler("top_k", 1), task) != unguarded


def test_an_interrupted_run_resumes_and_a_new_version_starts_afresh(subject, monkeypatch):
    monkeypatch.setattr(generation, "BATCH_TOKENS", 1)
    task, calls = Task("", PROMPTS, greedy(1)), []

    def interrupt_second(ids, scores):
        calls.append(ids.shape[1])
        if len(calls) == 2:
            raise KeyboardInterrupt
        return scores

    def method(version):
        return Method("fragile", lambda batch: {"logits_processor": [interrupt_second]}, version=version)

    with pytest.raises(KeyboardInterrupt):
        generate(subject, method("a"), task)
    assert generate(subject, method("a"), task) == generate(subject, UNGUARDED, task)
    assert calls == [1, 8, 8]
    generate(subject, method("b"), task)
    assert calls == [1, 8, 8, 1, 8]


def test_a_row_too_long_for_the_model_is_refused(subject):
    with pytest.raises(TipGuardError, match="takes at most"):
        generate(subject, UNGUARDED, Task("", PROMPTS, greedy(5000)))


def test_lower_precision_keeps_the_head_exact(subject):
    low = Subject(subject.name, "bfloat16").model
    assert low.get_input_embeddings().weight.dtype == torch.bfloat16
    assert torch.equal(low.get_output_embeddings().weight, subject.model.get_output_embeddings().weight)
    assert low(torch.tensor([[1, 2]])).logits.dtype == torch.float32


@pytest.mark.parametrize(("banned", "place"), [(3, 2), (2, None), (0, None), (1, 0)])
def test_only_a_top_token_that_matched_the_persons_can_be_overturned(banned, place):
    ids = torch.tensor([[0, 0, 1, 2, 3]])
    logits = torch.eye(4)[[0, 1, 0, 3, 0]][None]  # The model would have written 0 in place of 2.
    arguments = {"logits_processor": [lambda _, scores: scores.index_fill(1, torch.tensor(banned), -9)]}
    assert first_overturn(arguments, ids, logits, start=2) == place


def test_a_forced_token_overturns_the_persons_even_where_that_did_not_lead():
    ids, logits = torch.tensor([[0, 0, 2]]), torch.eye(4)[[0, 0, 0]][None]
    mask = {"logits_processor": [lambda _, scores: scores - 1000 * (torch.arange(4) != 3)]}
    assert first_overturn(mask, ids, logits, start=2) == 0
