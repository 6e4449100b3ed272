import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from support import CALM, tiny_model, tiny_tokenizer
from tipguard import TipGuard, detach
from tipguard.basins import BUILT_IN
from tipguard.control.policy import Policy
from tipguard.hf.calibration import profile
from tipguard.hf.calibration.profile import calibrate_ahead
from tipguard.store.catalogue import stored


@pytest.fixture
def calibrations(monkeypatch):
    """Grows by one for each calibration that is run."""
    runs, calibrate = [], profile.calibrate
    monkeypatch.setattr(
        profile,
        "calibrate",
        lambda *given: runs.append([kind.name for kind in given[1]]) or calibrate(*given),
    )
    return runs


def forecast(model, tokenizer, folder):
    detach(model)
    return TipGuard(model, tokenizer, cache_dir=folder).forecast([CALM])


def test_cached_and_rebuilt_when_damaged(tiny, tmp_path, calibrations):
    expected = forecast(*tiny, tmp_path)
    assert forecast(*tiny, tmp_path) == expected
    assert len(calibrations) == 1
    (path,) = tmp_path.rglob("noise-*/*.safetensors")
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)
    assert forecast(*tiny, tmp_path) == expected
    assert calibrations[1:] == [["noise"]]


def test_a_basin_is_calibrated_only_when_it_is_named(tiny, tmp_path, calibrations):
    for basins in (["noise"], ["noise", "loop"], ["loop"]):
        TipGuard(*tiny, basins=basins, cache_dir=tmp_path)
    assert calibrations == [["noise"], ["loop"]]


def test_a_fine_tune_is_noticed(tiny, calibrations):
    model, tokenizer = tiny
    guard = TipGuard(model, tokenizer)
    calibrations.clear()
    with torch.no_grad():
        model.model.layers[0].mlp.down_proj.weight.mul_(1.001)
        guard.forecast([CALM])
        assert not calibrations
        known = profile.attach(model).profiles[-1].made
        model.model.layers[0].mlp.down_proj.weight.mul_(1.5)
    guard.forecast([CALM])
    assert profile.attach(model).profiles[-1].made is not known


def test_kept_in_memory_when_the_cache_cannot_be_written(tiny, tmp_path, calibrations):
    blocked = tmp_path / "file"
    blocked.write_text("mine")
    for _ in range(2):
        assert TipGuard(*tiny, cache_dir=blocked).forecast([CALM])
    assert len(calibrations) == 1
    assert blocked.read_text() == "mine"


def test_calibration_leaves_the_model_and_the_random_state(tiny, tmp_path, calibrations):
    model, tokenizer = tiny_model(attention_dropout=0.5).train(), tiny[1]
    model.lm_head.eval()

    def snapshot():
        return (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),  # noqa: NPY002
            [module.training for module in model.modules()],
            [weight.sum().item() for weight in model.parameters()],
            model.generation_config.to_dict(),
            model.config.to_dict(),
            tokenizer.padding_side,
            torch.is_grad_enabled(),
            torch.get_num_threads(),
            torch.get_default_dtype(),
        )

    before = snapshot()
    assert forecast(model, tokenizer, tmp_path) == forecast(*tiny, tmp_path)
    assert snapshot() == before
    assert len(calibrations) == 1


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_stored_calibration_is_read_back(name, tmp_path):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    (path,) = calibrate_ahead(model, tokenizer, Policy.of(basins=[name]), tmp_path).values()
    assert [one.path for one in stored(BUILT_IN[name], path.parent)] == [path]


def test_two_processes_calibrate_once(tiny_folder, tmp_path):
    command = [sys.executable, "-m", "tipguard", "calibrate", tiny_folder, "--out", tmp_path]
    runs = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(2)
    ]
    outputs = [run.communicate(timeout=240) for run in runs]
    assert len(list(tmp_path.rglob("*.safetensors"))) == 3
    assert all(str(tmp_path) in printed for printed, _ in outputs)
    assert sum("Calibrating" in progress for _, progress in outputs) == 1
