import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tipguard.control.memory import Tape, blank_like


@pytest.mark.parametrize("keep", [torch.Tensor.detach, torch.Tensor.numpy, lambda tensor: tensor[1]])
def test_memory_is_recycled_only_when_nothing_refers_to_it(keep):
    like = torch.zeros(8, 50_000)
    first = blank_like(like).fill_(7)
    address, kept = first.data_ptr(), keep(first)
    del first
    blank_like(like).fill_(0)
    assert (kept == 7).all()
    del kept
    assert blank_like(like).data_ptr() == address


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.sampled_from([np.array, torch.tensor]))
def test_a_tape_equals_a_list_that_is_cut_at_each_write(steps_back, array):
    tape, expected = Tape(), []
    for value, back in enumerate(steps_back):
        step, written = max(0, len(expected) - back // 2 * back), array([value, -value])
        tape.write(step, written)
        expected[step:] = [written.tolist()]
        written += 1
    assert tape[:].tolist() == expected
    assert len(tape) == len(expected)
