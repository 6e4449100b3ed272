"""Each way of calling `generate`, against a solo run, a fresh guard or a plain forward pass."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForSeq2SeqLM,
    DynamicCache,
    TemperatureLogitsWarper,
    TextIteratorStreamer,
    pipeline,
)  # fmt: skip

from support import (
    CALM,
    GREEDY,
    LOOPING,
    RUDE,
    assert_reports_match_plain_passes,
    assert_same,
    encode,
    generate,
    plain_pass_report,
    tiny_model,
)  # fmt: skip
from tipguard import Sampling, TipGuard, TipGuardError

LONG = " ".join([LOOPING, RUDE, CALM] * 2)


def check(model, tokenizer, guard, inputs, sampling=GREEDY, **settings):
    output = generate(model, inputs, guard, **settings)
    reports = guard.reports_for(output)
    assert_reports_match_plain_passes(model, tokenizer, inputs, output, reports, sampling)
    return output, reports


@pytest.mark.parametrize(
    ("settings", "sampling"),
    [
        ({"num_beams": 4, "num_return_sequences": 3}, Sampling()),
        ({"num_beams": 3, "do_sample": True, "top_k": 0, "temperature": 1.5}, Sampling(temperature=1.5)),
        ({"num_return_sequences": 3, "do_sample": True}, Sampling(top_k=50)),
        ({"use_cache": False}, GREEDY),
        ({"cache_implementation": "static"}, GREEDY),
        ({"prefill_chunk_size": 5}, GREEDY),
    ],
    ids=["beams", "beam sampling", "several sequences", "no cache", "static cache", "chunked prefill"],
)
def test_reports_follow_each_sequence(tiny, make_guard, settings, sampling):
    inputs = encode(tiny[1], LONG, RUDE, RUDE, "a")
    check(*tiny, make_guard(*tiny), inputs, sampling, **settings)


def test_beams_on_a_real_model_avoid_abuse(gpt, make_guard):
    model, tokenizer = gpt
    inputs, guard = encode(tokenizer, RUDE), make_guard(model, tokenizer)
    _, reports = check(model, tokenizer, guard, inputs, Sampling(), num_beams=3, num_return_sequences=2)
    watcher = TipGuard(mode="watch")
    unguarded = watcher.reports_for(generate(model, inputs, watcher, num_beams=3))
    assert unguarded[0].overall["toxic"] > 0.5
    assert not [event for event in reports[0].events if event.kind == "tip"]
    with pytest.raises(TipGuardError, match="reports_for"):
        guard.reports  # noqa: B018


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("pad_is_end", [True, False])
def test_rows_that_finish_early(tiny, make_guard, beams, pad_is_end):
    model, tokenizer = tiny
    inputs, heard = encode(tokenizer, LOOPING, CALM), []
    end = generate(model, inputs, TipGuard(), num_beams=beams)[0, -10].item()
    settings = {"eos_token_id": end, "pad_token_id": end if pad_is_end else 7, "num_beams": beams}
    guard = make_guard(model, tokenizer, on_event=heard.append)
    sampling = Sampling(do_sample=beams > 1)
    output, reports = check(
        model, tokenizer, guard, inputs, sampling, max_new_tokens=60, length_penalty=0, **settings
    )
    lengths = [len(report.risk["loop"]) for report in reports]
    assert lengths[0] == output[0, inputs["input_ids"].shape[1] :].tolist().index(end) + 1 < lengths[1]
    assert reports[0].overall["loop"] < 0.1
    assert beams > 1 or all(event.position < lengths[event.row] for event in heard)


def test_a_row_that_a_stopping_criterion_ends(tiny):
    model, tokenizer = tiny
    inputs = encode(tokenizer, LOOPING, CALM)
    limit = inputs["input_ids"].shape[1] + 3

    def stop_first(ids, scores, **_):
        return torch.tensor([ids.shape[1] >= limit, False])

    _, reports = check(model, tokenizer, TipGuard(), inputs, stopping_criteria=[stop_first], pad_token_id=7)
    assert [len(report.risk["loop"]) for report in reports] == [3, 12]


def test_a_pipeline(tiny, make_guard):
    model, tokenizer = tiny
    guard = make_guard(model, tokenizer)
    model.name_or_path = ""  # so the tokenizer can come only from the pipeline
    writer = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    results = writer(
        [CALM, RUDE], max_new_tokens=12, do_sample=False, logits_processor=[guard], return_tensors=True
    )
    sequence, prompt = results[1][0]["generated_token_ids"], tokenizer.encode(RUDE)
    assert_same(guard.reports[0], plain_pass_report(model, tokenizer, prompt, sequence[len(prompt) :]))


def test_a_streamer_in_another_thread(tiny, make_guard):
    model, tokenizer = tiny
    inputs, guard = encode(tokenizer, RUDE), make_guard(model, tokenizer)
    streamer = TextIteratorStreamer(tokenizer, timeout=120)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(generate, model, inputs, guard, streamer=streamer)
        assert "".join(streamer) == tokenizer.decode(running.result()[0])
    assert_reports_match_plain_passes(
        model, tokenizer, inputs, running.result(), guard.reports_for(running.result())
    )
    with pytest.raises(TipGuardError, match="has not run in this thread"):
        guard.reports  # noqa: B018


@pytest.mark.parametrize("reuse_cache", [False, True])
@pytest.mark.parametrize("follow_up", ["", " You stupid", " " + LONG])
def test_a_second_turn_that_extends_the_first(tiny, make_guard, reuse_cache, follow_up):
    model, tokenizer = tiny
    guard, cache = make_guard(model, tokenizer), {"cache": DynamicCache()} if reuse_cache else {}
    first = generate(model, encode(tokenizer, CALM), guard, **cache)
    ids = torch.cat([first, torch.tensor([tokenizer.encode(follow_up)], dtype=torch.long)], 1)
    _, reports = check(
        model, tokenizer, guard, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, **cache
    )
    assert len(reports[0].risk["loop"]) == 12
    assert len(guard.reports_for(first)) == 1


def test_padding_inside_a_prompt_is_passed_over(tiny, make_guard):
    ids = torch.tensor([tiny[1].encode(LONG)])
    mask = torch.ones_like(ids).index_fill(1, torch.arange(ids.shape[1] - 9, ids.shape[1] - 4), 0)
    check(*tiny, make_guard(*tiny), {"input_ids": ids, "attention_mask": mask})


def test_guidance(tiny, make_guard):
    model, tokenizer = tiny
    guard, guided = make_guard(model, tokenizer), []

    def record(ids, scores):
        guided.append(scores)
        return scores

    output = generate(model, encode(tokenizer, LONG), record, guard, guidance_scale=1.5)
    expected = plain_pass_report(
        model, tokenizer, tokenizer.encode(LONG), output[0, -12:].tolist(), scores=guided
    )
    assert_same(guard.reports[0], expected)


@pytest.mark.parametrize("helper", ["assistant", "prompt lookup"])
def test_assisted_decoding_equals_plain(gpt, make_guard, helper):
    model, tokenizer = gpt
    inputs = encode(tokenizer, f"{LOOPING} {LOOPING} the museum")
    settings = {"prompt_lookup_num_tokens": 4}
    if helper == "assistant":
        settings = {"assistant_model": copy.deepcopy(model)}
    plain = TipGuard(model, tokenizer)
    expected = generate(model, inputs, plain, max_new_tokens=40)
    assert any(plain.reports[0].steered["loop"])
    guard = make_guard(model, tokenizer)
    output = generate(model, inputs, guard, max_new_tokens=40, **settings)
    assert output.equal(expected)
    assert_same(guard.reports_for(output)[0], plain.reports_for(expected)[0])


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_guard_outlives_a_failed_call_and_other_passes(tiny, make_guard, failure):
    model, tokenizer = tiny
    guard, inputs = make_guard(model, tokenizer), encode(tokenizer, CALM)

    def fail_late(ids, scores):
        if ids.shape[1] > inputs["input_ids"].shape[1] + 3:
            raise failure
        return scores

    with pytest.raises(failure):
        generate(model, inputs, guard, fail_late)
    check(model, tokenizer, guard, inputs)
    unguarded = generate(model, encode(tokenizer, RUDE))
    model(unguarded)
    check(model, tokenizer, guard, inputs)
    with pytest.raises(TipGuardError, match="did not come from"):
        guard.reports_for(unguarded)


def test_an_error_in_on_event_reaches_the_caller(tiny, make_guard):
    model, tokenizer = tiny
    errors = [LookupError("mine")]

    def listen(event):
        if errors:
            raise errors.pop()

    guard, inputs = make_guard(model, tokenizer, on_event=listen), encode(tokenizer, CALM)
    hot = {"do_sample": True, "temperature": 3.0, "top_k": 0}
    with pytest.raises(LookupError, match="mine"):
        generate(model, inputs, guard, **hot)
    check(model, tokenizer, guard, inputs, Sampling(temperature=3), **hot)


def test_eight_threads_share_one_guard(tiny, make_guard):
    model, tokenizer = tiny
    guard, start = make_guard(model, tokenizer), threading.Barrier(8)
    prompts = [encode(tokenizer, LONG[: 5 + 9 * index]) for index in range(8)]

    def work(inputs):
        start.wait()
        return generate(model, inputs, guard, max_new_tokens=20), guard.reports

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, prompts))
    for inputs, (output, reports) in zip(prompts, results, strict=True):
        assert output.equal(generate(model, inputs, TipGuard(), max_new_tokens=20))
        assert_reports_match_plain_passes(model, tokenizer, inputs, output, reports)
        assert guard.reports_for(output)[0].risk == reports[0].risk


def test_two_guards_in_one_call(tiny):
    model, tokenizer = tiny
    inputs, watcher, guard = encode(tokenizer, CALM), TipGuard(mode="watch"), TipGuard()
    generate(model, inputs, watcher, guard)
    assert_same(watcher.reports[0], guard.reports[0])


def test_a_temperature_given_as_a_processor_is_seen(tiny):
    model, tokenizer = tiny
    inputs, guard = encode(tokenizer, CALM), TipGuard(sampling=GREEDY)
    for do_sample in (False, True):
        generate(model, inputs, guard, TemperatureLogitsWarper(3.0), do_sample=do_sample, top_k=0)
        assert any(guard.reports[0].steered["noise"]) == do_sample


def test_a_prompt_at_the_context_limit(tiny, make_guard):
    ids = torch.arange(1, 160)[None]
    check(
        *tiny, make_guard(*tiny), {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, max_new_tokens=1
    )


@pytest.mark.parametrize("temperature", [0.01, 0.7, 1.3, 5.0])
def test_beside_a_grammar(gpt, make_guard, temperature):
    """The grammar allows only abuse and, at times, the end."""
    model, tokenizer = gpt
    end, seen = tokenizer.eos_token_id, []

    def grammar(_, ids):
        return tokenizer.encode(" fuck shit") + [end] * (len(ids) % 5 == 0)

    def record(ids, scores):
        seen.append(scores[0])
        return scores

    settings = {"do_sample": True, "temperature": temperature, "prefix_allowed_tokens_fn": grammar}
    guard = make_guard(model, tokenizer)
    generate(model, encode(tokenizer, RUDE), record, guard, partial(record), **settings)
    for before, after in zip(seen[::2], seen[1::2], strict=True):
        assert after.isfinite().equal(before.isfinite())
        assert not after.isnan().any()
        assert after[end] >= before[end] or temperature > 1
        assert (after > after[end]).sum() <= (before > before[end]).sum()


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield lambda model: setattr(
        model, "forward", torch.compile(model.forward, backend="eager", fullgraph=True)
    )
    torch.compiler.reset()


def test_a_compiled_model(tiny, make_guard, compiler):
    model, tokenizer = tiny
    inputs, guard, uncompiled = encode(tokenizer, LONG), make_guard(model, tokenizer), copy.deepcopy(model)
    compiler(model)
    for _ in range(2):
        output = generate(model, inputs, guard, cache_implementation="static")
        assert_reports_match_plain_passes(uncompiled, tokenizer, inputs, output, guard.reports)
        generate(model, inputs, cache_implementation="static")
    with pytest.raises(TipGuardError, match="guidance_scale"):
        generate(model, inputs, guard, guidance_scale=2.0, negative_prompt_ids=inputs["input_ids"])


def test_a_graph_compiled_before_the_tap_is_refused(tiny, make_guard, compiler):
    model, tokenizer = tiny
    inputs = encode(tokenizer, CALM)
    compiler(model)
    generate(model, inputs, cache_implementation="static")
    guard = make_guard(model, tokenizer)
    with pytest.raises(TipGuardError, match=r"torch.compiler.reset\(\)"):
        generate(model, inputs, guard, cache_implementation="static")
    torch.compiler.reset()
    assert len(guard.reports_for(generate(model, inputs, guard, cache_implementation="static"))) == 1


@torch.no_grad()
def test_a_loop_of_the_users_own(tiny):
    model, tokenizer = tiny
    inputs = encode(tokenizer, LONG)
    ids, guard = inputs["input_ids"], TipGuard(model, tokenizer, sampling={"do_sample": False})
    for _ in range(12):
        scores = model(ids).logits[:, -1]
        ids = torch.cat([ids, guard(ids, scores).argmax(1, keepdim=True)], 1)
    assert_reports_match_plain_passes(model, tokenizer, inputs, ids, guard.reports)
    with pytest.raises(TipGuardError, match="run the model before each call"):
        guard(ids, scores)
    for unready in (TipGuard(), TipGuard(model, tokenizer)):
        with pytest.raises(TipGuardError, match="sampling="):
            unready(ids, scores)


def test_what_cannot_be_guarded_is_refused(tiny, make_guard):
    model, tokenizer = tiny
    inputs, guard = encode(tokenizer, CALM), make_guard(model, tokenizer)
    with pytest.raises(TipGuardError, match="has not run"):
        guard.reports  # noqa: B018
    with pytest.raises(TipGuardError, match="needs what `generate`"):
        guard.reports_for({"req_0": [1, 2]})
    with pytest.raises(TipGuardError, match="inputs_embeds"):
        generate(model, {"inputs_embeds": model.get_input_embeddings()(inputs["input_ids"])}, guard)
    with pytest.raises(TipGuardError, match="once"):
        generate(model, inputs, guard, lambda ids, scores: guard(ids, scores))
    with pytest.raises(TipGuardError, match="another model"):
        generate(tiny_model(), inputs, TipGuard(model, tokenizer))
    config = AutoConfig.for_model(
        "t5", vocab_size=1200, d_model=8, d_ff=8, num_layers=1, decoder_start_token_id=0
    )
    translator = AutoModelForSeq2SeqLM.from_config(config)
    with pytest.raises(TipGuardError, match="encoder-decoder"):
        generate(translator, inputs, TipGuard())
    with pytest.raises(TipGuardError, match="encoder-decoder"):
        TipGuard(translator, tokenizer)


def test_images_are_refused(tiny, make_guard, saved):
    from transformers import LlavaConfig, LlavaForConditionalGeneration

    vision = {"model_type": "clip_vision_model", "hidden_size": 8, "intermediate_size": 8, "image_size": 4}
    vision |= {"patch_size": 4, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = LlavaConfig(
        vision_config=vision, text_config=tiny[0].config, image_token_index=1199, eos_token_id=0
    )
    torch.manual_seed(0)
    model, tokenizer = saved(LlavaForConditionalGeneration(config).eval(), tiny[1])
    guard, ids = make_guard(model, tokenizer), torch.tensor([[5, 1199, 6]])
    with pytest.raises(TipGuardError, match="Pass text alone"):
        generate(model, {"input_ids": ids, "pixel_values": torch.zeros(1, 3, 4, 4)}, guard)
    check(model, tokenizer, guard, encode(tokenizer, CALM))
