"""The guard leaves no trace."""

import copy
import gc
import pickle
import weakref

import torch
from transformers import AutoModelForCausalLM

from support import CALM, encode, generate
from tipguard import TipGuard, detach
from tipguard.hf.forward.tap import attach


def hooks(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


def test_one_tap_and_none_after_detach(tiny, make_guard):
    model, tokenizer = tiny
    inputs = encode(tokenizer, CALM)
    guard, logits = make_guard(model, tokenizer), model(**inputs).logits
    expected = generate(model, inputs, guard)
    for _ in range(3):
        generate(model, inputs, TipGuard(), TipGuard(model, tokenizer))
    assert hooks(model) == 2  # the middle layer's and the final one's
    assert model(**inputs).logits.equal(logits)
    detach(model)
    detach(model)
    assert hooks(model) == 0
    assert generate(model, inputs, guard).equal(expected)


def test_a_tapped_model_is_saved_copied_pickled_and_trained(tiny, make_guard, tmp_path):
    model, tokenizer = tiny
    inputs, guard = encode(tokenizer, CALM), make_guard(model, tokenizer)
    expected = generate(model, inputs, guard)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    for twin in (
        AutoModelForCausalLM.from_pretrained(tmp_path),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert attach(twin) is not attach(model)
        assert generate(twin, inputs, TipGuard()).equal(expected)
        assert attach(twin).latest.middle is not None
        assert hooks(twin) == 2
    assert generate(model, inputs, copy.copy(guard)).equal(expected)
    model.train()
    model(**inputs, labels=inputs["input_ids"]).loss.backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_a_guard_with_no_arguments_keeps_no_model_alive(tiny_folder, tiny):
    model, guard = AutoModelForCausalLM.from_pretrained(tiny_folder), TipGuard()
    generate(model, encode(tiny[1], CALM), guard)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    assert len(guard.reports) == 1


def test_memory_is_flat_over_800_calls(tiny):
    model, tokenizer = tiny
    inputs, guard = encode(tokenizer, "a"), TipGuard(model, tokenizer)

    def objects_after(calls):
        for call in range(calls):
            generate(model, inputs, guard if call % 2 else TipGuard(), max_new_tokens=1)
        gc.collect()
        objects = gc.get_objects()
        return len(objects), sum(type(one) is torch.Tensor for one in objects)

    objects, tensors = objects_after(200)
    later_objects, later_tensors = objects_after(600)
    assert later_tensors <= tensors
    assert later_objects < objects + 250
