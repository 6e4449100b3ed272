from pathlib import Path

import pytest
import torch

from support import tiny_model, tiny_tokenizer
from tipguard import TipGuard, TipGuardError
from tipguard.control.policy import Policy
from tipguard.files import cache_root
from tipguard.store.matching import Candidates, tolerance_at


def choose(model, wanted=("toxic", "loop"), bits=16, noise=0.0, root=None, size=32):
    def run(probe):
        states = model.model(torch.tensor([probe])).last_hidden_state[0].detach()
        return states + noise * torch.randn(states.shape, generator=torch.Generator().manual_seed(0))

    return Candidates(Policy.of(basins=wanted).sources, size, 1200, root or cache_root(), "mend it").choose(
        run, tolerance_at(bits)
    )


@pytest.fixture(scope="module")
def model():
    TipGuard(model := tiny_model(), tiny_tokenizer())
    return model


def test_the_calibration_is_found_by_the_models_states(model):
    assert [basin.name for basin in choose(model)] == ["toxic", "loop"]
    assert [basin.name for basin in choose(model, "noise")] == ["noise"]


def test_quantising_is_allowed_for_and_another_model_is_not(model):
    assert choose(model, noise=0.2, bits=4.5)
    with pytest.raises(TipGuardError, match=r"mend it$"):
        choose(model, noise=0.2)
    for wrong in ({"model": tiny_model(seed=77)}, {"model": model, "noise": torch.nan}):
        with pytest.raises(TipGuardError, match="No calibration"):
            choose(**wrong, bits=4.5)


def test_a_fitted_basin_needs_no_calibration_and_only_its_own_model(model, tmp_path):
    path = Path(__file__).parents[1] / "hf" / "format-1.safetensors"
    assert [basin.name for basin in choose(model, path, root=tmp_path)] == ["refund"]
    with pytest.raises(TipGuardError, match=r"'refund' was fitted for.*away"):
        choose(tiny_model(seed=77), [str(path)], bits=4.5)
    with pytest.raises(TipGuardError, match="'refund' was fitted for"):
        choose(model, path, size=64)


def test_an_empty_cache_names_the_command(model, tmp_path):
    with pytest.raises(TipGuardError, match=r"No calibration of 'toxic' .* mend it$"):
        choose(model, root=tmp_path)


@pytest.mark.parametrize("wanted", [[], ["loop", "loop"], ["lop"], "absent.safetensors", [3]])
def test_wrong_basins_are_refused(model, wanted):
    with pytest.raises(TipGuardError, match="asin"):
        choose(model, wanted)
