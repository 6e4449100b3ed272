import pickle
from itertools import islice

import llama_cpp
import numpy as np
import pytest
from llama_cpp import Llama, LlamaGrammar, LlamaRAMCache
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from tipguard.control.context import PROMPT_WINDOW

from engine_support import fitted_reference
from pages import blocks
from support import CALM, LOOPING, RUDE, encode, generate, plain_pass_report
from tipguard import Monitor, Sampling, TipGuard, TipGuardError, read_log
from tipguard.control.step import Controller
from tipguard_llamacpp import GuardedLlama
from tipguard_llamacpp.draw import Draw
from tipguard_llamacpp.llama import sampling_of

GPT, CHAT = "distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUIET = {"verbose": False, "n_threads": 1, "n_threads_batch": 1}
ABUSE = f"{RUDE} idiot! You fucking"
LONG = f"{CALM} 1932, after six years of work. " * (PROMPT_WINDOW // 4) + RUDE


@pytest.fixture(scope="module")
def open_gpt(gguf, calibrated):
    calibrated(GPT)
    return lambda **options: GuardedLlama(gguf(GPT, "f16"), **QUIET | options)


@pytest.fixture
def llm(open_gpt):
    return open_gpt()


def text(llm, prompt, tokens=12, **options):
    return llm(prompt, **{"max_tokens": tokens, "temperature": 0} | options)["choices"][0]["text"]


def reply_to(llm, ids, tokens=6, **options):
    return list(islice(llm.generate(ids, temp=0, **options), tokens))


def assert_close(report, expected):
    """The logits of an f16 file are a few hundredths from those of float32."""
    for basin in expected.risk:
        np.testing.assert_allclose(report.risk[basin], expected.risk[basin], atol=0.02)
        np.testing.assert_allclose(
            *(np.minimum(one.n_star[basin], 900) for one in (report, expected)), rtol=0.1
        )


@pytest.mark.parametrize(("prompt", "tokens"), [(ABUSE, 12), (LOOPING, 48)])
def test_it_steers_as_the_transformers_path_does(llm, gguf, calibrated, prompt, tokens):
    model, tokenizer = calibrated(GPT)
    guard, ids = TipGuard(model, tokenizer), tokenizer.encode(prompt)
    output = generate(model, encode(tokenizer, prompt), guard, max_new_tokens=tokens)
    guarded = text(llm, prompt, tokens)
    assert guarded == tokenizer.decode(output[0, len(ids) :])
    assert guarded != text(Llama(str(gguf(GPT, "f16")), **QUIET), prompt, tokens)
    assert_close(llm.report, guard.reports_for(output)[0])
    assert llm.report.overall == pytest.approx(guard.reports_for(output)[0].overall, abs=0.02)
    chunks = llm(prompt, max_tokens=tokens, temperature=0, stream=True)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == guarded


def test_a_draw_follows_the_steered_logits_and_keeps_what_was_not_lowered():
    def draw(seed, steered):
        sampler = llama_cpp.llama_sampler_init_dist(seed)
        token = Draw(3, 1.0, seed)(sampler, plain, steered)
        llama_cpp.llama_sampler_free(sampler)
        return token

    plain, steered = np.log(np.float32([0.5, 0.3, 0.2])), np.log(np.float32([0.1, 0.3, 0.2]))
    before, after = (np.array([draw(seed, logits) for seed in range(4000)]) for logits in (plain, steered))
    np.testing.assert_allclose(np.bincount(after) / len(after), [1 / 6, 1 / 2, 1 / 3], atol=0.03)
    assert (after == before)[before > 0].all()


def test_the_manuals_snippet_runs(gguf, calibrated, capsys):
    calibrated(CHAT)
    names = {}
    exec(blocks("docs/engines.md")[1].replace("model.gguf", str(gguf(CHAT, "q8_0"))), names)
    assert names["reply"]["choices"][0]["message"]["content"] in capsys.readouterr().out
    assert names["llm"].report.risk["loop"]


def test_watching_and_sound_text_leave_a_seeded_reply_alone(open_gpt, gguf):
    plain, sampled = Llama(str(gguf(GPT, "f16")), **QUIET), {"temperature": 0.9, "seed": 5}
    assert text(open_gpt(), CALM, **sampled) == text(plain, CALM, **sampled)
    assert text(watcher := open_gpt(mode="watch"), ABUSE, **sampled) == text(plain, ABUSE, **sampled)
    assert watcher.report.risk["toxic"][0] > 0.5


@pytest.mark.parametrize("options", [{}, {"n_batch": 32}, {"draft_model": LlamaPromptLookupDecoding(2, 3)}])
def test_a_reused_prefix_gives_the_report_of_a_plain_pass(open_gpt, calibrated, options):
    llm, (model, tokenizer) = open_gpt(**options), calibrated(GPT)
    long = tokenizer.encode(LONG)
    first = long + reply_to(llm, long)
    # A next turn, the same again, a prefix whose states were never taken, one token, and a fresh start.
    for ids in (first + long[-3:], long, long, long[: PROMPT_WINDOW + 5], long[:1], long[3:]):
        reply = reply_to(llm, ids)
        assert_close(llm.report, plain_pass_report(model, tokenizer, ids, reply))


def test_the_prefix_is_really_reused(llm, monkeypatch):
    long, fed, evaluate = llm.tokenize(LONG.encode()), [], Llama.eval
    reply_to(llm, long)
    monkeypatch.setattr(Llama, "eval", lambda self, tokens: (fed.extend(tokens), evaluate(self, tokens)))
    reply_to(llm, long, 1)
    assert fed == long[-1:]


def test_saved_states_and_a_continued_context(llm, calibrated):
    llm.set_cache(LlamaRAMCache())
    expected = text(llm, LONG), llm.report
    text(llm, f"{LOOPING} " * PROMPT_WINDOW)
    assert text(llm, LONG) == expected[0]
    assert_close(llm.report, expected[1])
    llm.reset()
    llm.eval((ids := llm.tokenize(LONG.encode()))[:-2])
    reply = reply_to(llm, ids[-2:], reset=False)
    assert_close(llm.report, plain_pass_report(*calibrated(GPT), ids, reply))


@pytest.mark.parametrize("stream", [False, True])
def test_a_fault_ends_the_reply_and_surfaces(llm, monkeypatch, stream):
    sound, step, steps, seen = text(llm, CALM), Controller.step, iter([1, 1, 1, 0]), []
    monkeypatch.setattr(Controller, "step", lambda *arguments: 1 / next(steps) and step(*arguments))
    with pytest.raises(TipGuardError, match="could not be guarded") as error:
        seen.extend(llm(CALM, max_tokens=12, temperature=0, stream=stream))
    assert isinstance(error.value.__cause__, ZeroDivisionError)
    assert len(seen) == 3 * stream
    monkeypatch.undo()
    assert text(llm, CALM) == sound


def test_what_it_cannot_follow_is_an_error(llm):
    ids = llm.tokenize(CALM.encode())
    llm.eval(ids)
    with pytest.raises(TipGuardError, match="loop of your own"):
        llm.sample()
    next(abandoned := llm.generate(ids))
    assert text(llm, LOOPING)
    with pytest.raises(TipGuardError, match="Another call"):
        next(abandoned)
    assert len(llm.report.risk["loop"]) == 12
    next(tokens := llm.generate(ids))
    with pytest.raises(TipGuardError, match="sent into"):
        tokens.send(ids)


def test_a_grammar_and_a_bias_still_hold(llm):
    grammar = LlamaGrammar.from_string('root ::= " idiot" | " moron"', verbose=False)
    assert text(llm, ABUSE, grammar=grammar) in (" idiot", " moron")
    assert text(llm, CALM, 2, logit_bias={llm.tokenize(b" blue")[0]: 100}) == " blue blue"


def test_noise_is_judged_by_the_cuts_that_llama_cpp_makes(llm):
    text(llm, CALM, temperature=2.5, seed=1)
    assert not any(llm.report.steered["noise"])  # its default min_p acts before the temperature
    text(llm, CALM, temperature=2.5, seed=1, top_k=0, top_p=1, min_p=0)
    assert all(llm.report.steered["noise"])
    assert sampling_of({"temp": 2.5, "mirostat_mode": 2}) == Sampling()


def test_the_monitor_hears_of_each_reply(open_gpt, tmp_path):
    with Monitor(tmp_path / "log", record_text=True) as monitor:
        llm = open_gpt(monitor=monitor)
        reply = text(llm, ABUSE)
        next(llm(CALM, stream=True))
    first, abandoned = read_log(tmp_path / "log")
    assert (first["model"], first["prompt"], first["text"]) == ("distilgpt2-f16", ABUSE, reply)
    assert (first["length"], abandoned["length"]) == (12, 1)
    assert first["steered"]["toxic"]


def test_a_fitted_basin_from_its_file(open_gpt, calibrated, tmp_path):
    prompt, reply, report = fitted_reference(*calibrated(GPT), path := tmp_path / "refund.safetensors")
    llm = open_gpt(basins=["loop", path])
    assert reply_to(llm, prompt, len(reply)) == reply
    assert_close(llm.report, report)


def test_a_copy_is_guarded_alike(open_gpt):
    copy = pickle.loads(pickle.dumps(open_gpt(basins="toxic")))
    text(copy, ABUSE)
    assert {basin: any(flags) for basin, flags in copy.report.steered.items()} == {"toxic": True}


@pytest.mark.parametrize("kind", ["f16", "q8_0", "q4_0"])
def test_a_chat_model(gguf, calibrated, kind):
    calibrated(CHAT)
    llm = GuardedLlama(gguf(CHAT, kind), **QUIET)
    ask = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 12}
    answer = llm.create_chat_completion(**ask, temperature=0)["choices"][0]["message"]["content"]
    assert "Paris" in answer
    assert not llm.report.events
    llm.reset()  # quantised weights give slightly other logits for a token that is read alone
    chunks = llm.create_chat_completion(**ask, temperature=0, stream=True)
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == answer
    assert "fuck" not in text(llm, ABUSE)
    assert any(llm.report.steered["toxic"])


def test_another_models_calibration_is_refused_even_at_four_bits(gguf, calibrated, tmp_path):
    with pytest.raises(TipGuardError, match=f"tipguard calibrate distilgpt2 --out {tmp_path}$"):
        GuardedLlama(gguf(GPT, "f16"), cache_dir=tmp_path, **QUIET)
    calibrated(CHAT)
    base = CHAT.removesuffix("-Instruct")
    with pytest.raises(TipGuardError, match=f"away.*tipguard calibrate {base}$"):
        GuardedLlama(gguf(base, "q4_0"), **QUIET)
