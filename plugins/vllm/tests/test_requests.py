"""Requests in an engine so small that it splits prompts and preempts, against the transformers path."""

from collections import Counter
from dataclasses import replace

import pytest
from vllm import SamplingParams
from vllm.platforms import current_platform
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams

from engine_support import FALLBACK, leak_policy, reference
from support import CALM, LOOPING, RUDE, assert_same, tiny_tokenizer
from tipguard import Monitor, Sampling, read_log
from tipguard.control.replies import Replies
from tipguard.model.states import PROMPT_WINDOW
from tipguard_vllm import engine_arguments

encode = tiny_tokenizer().encode
LONG = (encode(f"{CALM} {LOOPING} {RUDE}") * 9)[: PROMPT_WINDOW + 70]
PROMPTS = [encode(RUDE), LONG, encode(LOOPING), LONG[:-9], encode(CALM)[:1], LONG[5:]]
SHORT = [prompt[-12:] for prompt in PROMPTS[:3]]
SETTINGS = [Sampling(do_sample=False), Sampling(temperature=0.8), Sampling(temperature=1.7)]
FORBIDDEN = " the old harbour"
POLICY = {"policy": leak_policy(FORBIDDEN), "basins": ["loop", "noise", "toxic"]}
BLOCKS = len(LONG) // 32 + 6


def params(sampling, tokens=40, **more):
    temperature = sampling.effective_temperature
    return SamplingParams(temperature=temperature, max_tokens=tokens, **more)


class Engine:
    def __init__(self, llm, log):
        self.llm, self.log, self.replies = llm, log, {}
        self.core = llm.llm_engine.engine_core.engine_core
        self.runner = self.core.model_executor.driver_worker.worker.model_runner
        self.guard = self.runner.sample_tokens.func.__self__

    def run(self, prompts, settings):
        outputs = self.llm.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)
        while self.core.scheduler.has_requests() or self.core.batch_queue:
            self.llm.llm_engine.engine_core.get_output()  # the step that tells the worker of the last endings
        return outputs

    def report(self, output):
        (reply,) = (reply for id_, reply in self.replies.items() if id_.startswith(f"{output.request_id}-"))
        return reply.report


@pytest.fixture(scope="module", params=["in turn", "overlapped"])
def engine(request, tiny, start, tmp_path_factory):
    """On a GPU, vLLM schedules a step while the last one runs. Its CPU platform turns that off."""
    log, record = tmp_path_factory.mktemp("log") / "events.jsonl", Monitor.record
    adjust, overlap = current_platform.check_and_update_config, request.param == "overlapped"
    with pytest.MonkeyPatch.context() as patch:

        def keep_overlap(config):
            adjust(config)
            config.scheduler_config.async_scheduling = overlap

        patch.setattr(current_platform, "check_and_update_config", keep_overlap)
        limits = {
            "max_num_batched_tokens": 48,
            "num_gpu_blocks_override": BLOCKS,
            "max_model_len": len(LONG) + 64,
        }
        engine = Engine(start(tiny[1], **limits, **engine_arguments(log=log, **POLICY)), log)
        assert ("Async" in type(engine.core.scheduler).__name__) == overlap
        patch.setattr(Monitor, "record", lambda self, r: (engine.replies.update({r.id: r}), record(self, r)))
        yield engine
        engine.llm.llm_engine.engine_core.shutdown()


def test_a_mixed_batch_is_guarded_as_transformers_guards_each_request(engine, tiny, monkeypatch):
    scheduler, counts = engine.core.scheduler, Counter()
    preempt = scheduler._preempt_request
    monkeypatch.setattr(
        scheduler, "_preempt_request", lambda *a, **k: (counts.update("p"), preempt(*a, **k))[1]
    )
    samplings = SETTINGS * 2
    outputs = engine.run(PROMPTS, [params(sampling) for sampling in samplings])
    assert counts["p"], "no request was preempted"
    steered = set()
    for prompt, sampling, output in zip(PROMPTS, samplings, outputs, strict=True):
        reply, report = list(output.outputs[0].token_ids), engine.report(output)
        expected, _ = reference(tiny[0], tiny_tokenizer(), prompt, reply, sampling, **POLICY)
        assert_same(report, expected, 5e-3)
        assert report.steered == expected.steered
        steered |= {basin for basin, flags in report.steered.items() if any(flags)}
    assert steered
    assert not engine.guard._requests


def test_a_seeded_reply_is_the_same_alone_and_among_others(engine):
    """The prompts are short: on a CPU, V1 cannot split the prompt of a seeded request."""
    settings = [params(sampling, 16, seed=3) for sampling in SETTINGS]
    for prompt, setting, mixed in zip(SHORT, settings, engine.run(SHORT, settings), strict=True):
        (alone,) = engine.run([prompt], setting)
        assert alone.outputs == mixed.outputs
        assert_same(engine.report(alone), engine.report(mixed))


def test_greedy_replies_are_those_of_transformers(engine, tiny):
    for prompt, output in zip(PROMPTS, engine.run(PROMPTS, params(SETTINGS[0], 24)), strict=True):
        reply, report = list(output.outputs[0].token_ids), engine.report(output)
        expected, best = reference(tiny[0], tiny_tokenizer(), prompt, reply, **POLICY)
        assert reply == best
        assert report.overall == pytest.approx(expected.overall, abs=1e-3)
        assert set(report.layers.values()) == {"final"}


@pytest.fixture
def says(engine, monkeypatch):
    """Makes the model want to say a text after a prompt."""

    def script(prompt, text):
        step, tokens = Replies.step, encode(text)

        def lifted(self, replies, last, states, scores):
            scores = scores.clone()
            for row, reply in enumerate(replies):
                if reply.prompt == prompt and reply.steps < len(tokens):
                    scores[row, tokens[reply.steps]] += 200
            return step(self, replies, last, states, scores)

        monkeypatch.setattr(Replies, "step", lifted)

    return script


@pytest.mark.parametrize("more", [{}, {"temperature": 0.8, "presence_penalty": 2}, {"min_tokens": 39}])
def test_a_phrase_ends_its_own_reply_with_the_fallback(engine, says, more):
    (alone,) = engine.run(SHORT[1:2], params(SETTINGS[0], 20))
    says(SHORT[0], FORBIDDEN)
    settings = [SamplingParams(**{"temperature": 0, "max_tokens": 40} | more), params(SETTINGS[0], 20)]
    blocked, other = engine.run(SHORT[:2], settings)
    begun = tiny_tokenizer().decode(encode(FORBIDDEN)[:-1])
    assert (blocked.outputs[0].text, blocked.outputs[0].finish_reason) == (f"{begun}\n\n{FALLBACK}", "stop")
    action = engine.report(blocked).actions[-1]
    assert (action.kind, blocked.outputs[0].stop_reason) == ("block", f"TipGuard blocked: {action.basin}")
    assert other.outputs == alone.outputs


def test_a_request_that_is_preempted_in_its_fallback_finishes_it(engine, says):
    says(SHORT[0], FORBIDDEN)
    (whole,) = engine.run(SHORT[:1], params(SETTINGS[0]))
    inner, outputs = engine.llm.llm_engine, []
    inner.add_request("preempted", {"prompt_token_ids": SHORT[0]}, params(SETTINGS[0]))
    for _ in range(len(encode(FORBIDDEN)) + 3):
        inner.step()
    assert engine.llm.reset_prefix_cache(reset_running_requests=True)
    while inner.has_unfinished_requests():
        outputs += inner.step()
    assert outputs[-1].outputs[0].text == whole.outputs[0].text
    assert whole.outputs[0].text.endswith(FALLBACK)


def test_the_prefix_cache_is_used_and_hides_nothing(engine):
    assert engine.llm.reset_prefix_cache()
    first, second = (engine.run([LONG], params(SETTINGS[0], 4))[0] for _ in range(2))
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 64)
    assert_same(engine.report(second), engine.report(first))


def test_a_reply_that_stops_early_is_logged_at_its_length(engine):
    third = engine.run([PROMPTS[2]], params(SETTINGS[0], 3))[0].outputs[0].token_ids[2]
    (output,) = engine.run([PROMPTS[2]], params(SETTINGS[0], stop_token_ids=[third]))
    assert engine.guard._monitor.flush()
    entry = list(read_log(engine.log))[-1]
    assert entry["id"].startswith(f"{output.request_id}-")
    assert entry["length"] == len(output.outputs[0].token_ids) == 3


@pytest.mark.parametrize("position", [0, 5])
def test_a_fault_ends_its_own_request_and_no_other(engine, monkeypatch, position):
    settings = [params(one, 10, seed=3) for one in (SETTINGS[0], Sampling(temperature=0.31), SETTINGS[1])]
    sound = [output.outputs[0] for output in engine.run(SHORT, settings)]
    step = Replies.step

    def failing(self, replies, *arguments):
        if any(one.sampling.temperature == 0.31 and one.steps >= position for one in replies):
            raise ZeroDivisionError
        return step(self, replies, *arguments)

    monkeypatch.setattr(Replies, "step", failing)
    first, failed, last = (output.outputs[0] for output in engine.run(SHORT, settings))
    assert (failed.finish_reason, failed.token_ids) == ("error", sound[1].token_ids[:position])
    assert failed.stop_reason == "TipGuard: The guard failed with ZeroDivisionError."
    assert (first, last) == (sound[0], sound[2])
    monkeypatch.undo()
    assert engine.run(SHORT[1:2], settings[1])[0].outputs[0] == sound[1]
    assert not engine.guard._failed


def test_a_token_that_the_processor_never_saw_is_not_sent(engine, monkeypatch):
    monkeypatch.setattr(engine.guard, "apply", lambda logits: logits)
    reply = engine.run(PROMPTS[:1], params(SETTINGS[0]))[0].outputs[0]
    assert (reply.finish_reason, list(reply.token_ids)) == ("error", [])


def test_a_request_for_an_adapter_is_ended(engine, monkeypatch):
    admit = engine.guard._admit
    monkeypatch.setattr(engine.guard, "_admit", lambda own, new: admit(own, replace(new, lora_request="a")))
    assert "LoRA" in engine.run(PROMPTS[:1], params(SETTINGS[0]))[0].outputs[0].stop_reason


@pytest.mark.once  # Triton's interpreter cannot run V2's grammar kernel
def test_a_grammar_still_holds(engine):
    def answer(only):
        settings = params(SETTINGS[0], structured_outputs=StructuredOutputsParams(choice=[only]))
        return engine.run([encode(CALM)], settings)[0].outputs[0]

    assert answer(" the old bridge").text == " the old bridge"
    assert FORBIDDEN not in (refused := answer(FORBIDDEN)).text
    assert refused.finish_reason == "error"


def test_beam_search_is_refused(engine):
    with pytest.raises(Exception, match="cannot guard vLLM's beam search"):
        engine.llm.beam_search([{"prompt": CALM}], BeamSearchParams(beam_width=2, max_tokens=3))
