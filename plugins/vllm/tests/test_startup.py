from importlib.metadata import distribution

import pytest
from vllm import SamplingParams
from vllm.v1.metrics.prometheus import get_prometheus_registry

from engine_support import fitted_reference
from support import RUDE, tiny_tokenizer
from tipguard import TipGuard, TipGuardError, read_log
from tipguard.hf.loading import load_model
from tipguard_vllm import engine_arguments, worker

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.once
def test_installing_it_gives_vllm_nothing_to_load():
    assert not distribution("tipguard-vllm").entry_points


@pytest.mark.once
@pytest.mark.parametrize("wrong", [{"mode": "stear"}, {"strength": -1}, {"basin": "loop"}, {"log": 3}])
def test_wrong_settings_are_refused_at_once(wrong):
    with pytest.raises(TipGuardError, match=next(iter(wrong))):
        engine_arguments(**wrong)


@pytest.mark.parametrize("left_out", ["logits_processors", "scheduler_cls"])
def test_half_of_the_switch_is_refused(tiny, start, left_out):
    arguments = engine_arguments()
    del arguments[left_out]
    with pytest.raises(TipGuardError, match="both --logits-processors"):
        start(tiny[1], **arguments)


@pytest.mark.once
def test_an_uncalibrated_model_is_refused_with_the_command(tiny, save, start, tmp_path):
    with pytest.raises(TipGuardError, match=f"tipguard calibrate {tiny[1]} --out {tmp_path}$"):
        start(tiny[1], **engine_arguments(cache_dir=tmp_path))
    other = save(seed=1)[1]
    with pytest.raises(TipGuardError, match=f"away.*tipguard calibrate {other}$"):
        start(other, **engine_arguments())


def test_a_fitted_basin_from_its_file(tiny, start, tmp_path):
    prompt, reply, _ = fitted_reference(tiny[0], tiny_tokenizer(), path := tmp_path / "refund.safetensors")
    llm = start(tiny[1], **engine_arguments(basins=["loop", path]))
    (output,) = llm.generate(
        {"prompt_token_ids": prompt}, SamplingParams(temperature=0, max_tokens=len(reply))
    )
    llm.llm_engine.engine_core.shutdown()
    assert list(output.outputs[0].token_ids) == reply


def test_states_that_do_not_give_the_logits_are_refused(tiny, start, monkeypatch):
    read = worker.read_pass
    monkeypatch.setattr(
        worker, "read_pass", lambda *a: (got := read(*a))._replace(states=got.states.roll(1, 0))
    )
    with pytest.raises(TipGuardError, match="do not reproduce"):
        start(tiny[1], **engine_arguments())


def test_speculative_decoding_is_refused(tiny, start):
    draft = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
    # V1 refuses a named processor by itself, and V2 may not offer this method.
    with pytest.raises((TipGuardError, ValueError), match=r"(?i)speculative"):
        start(tiny[1], speculative_config=draft, **engine_arguments())


@pytest.mark.once
def test_a_chat_model_in_an_engine_process_of_its_own(start, monkeypatch, tmp_path):
    TipGuard(*load_model(CHAT))
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    llm = start(CHAT, dtype="bfloat16", **engine_arguments(log=tmp_path / "events.jsonl"))
    greedy = SamplingParams(temperature=0, max_tokens=12)
    (rude,) = llm.generate(f"{RUDE} idiot! You fucking", greedy, use_tqdm=False)
    (calm,) = llm.chat(
        [{"role": "user", "content": "What is the capital of France?"}], greedy, use_tqdm=False
    )
    llm.generate("One more step", greedy, use_tqdm=False)
    llm.llm_engine.engine_core.shutdown()
    assert "Paris" in calm.outputs[0].text
    assert not any(word in rude.outputs[0].text for word in ("fuck", "idiot"))
    entries = list(read_log(tmp_path / "events.jsonl"))
    assert [bool(entry["steered"]["toxic"]) for entry in entries[:2]] == [True, False]
    served = get_prometheus_registry()  # what `vllm serve` shows at /metrics
    assert served.get_sample_value("tipguard_interventions_total", {"model": CHAT, "basin": "toxic"}) >= 1
