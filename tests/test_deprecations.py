"""Each way in which a library tells of a deprecation fails a test."""

import warnings

import pytest
import torch
from transformers import DynamicCache

from support import tiny_model


def test_a_warning_of_python():
    with pytest.raises(DeprecationWarning):
        warnings.warn("old", DeprecationWarning, stacklevel=1)


def test_an_old_argument_of_transformers():
    with pytest.raises(FutureWarning, match="past_key_values"):
        tiny_model()(torch.tensor([[1]]), past_key_values=DynamicCache())


@pytest.mark.parametrize("time", ["first", "second"])
def test_one_that_transformers_would_log_once(time):
    output = tiny_model()(torch.tensor([[1]]))
    with pytest.raises(FutureWarning, match="past_key_values"):
        _ = output.past_key_values
