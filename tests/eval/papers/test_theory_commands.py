import json

import numpy as np
import pytest
from scipy.stats import kstest

from tipguard import TipGuardError
from tipguard.theory.spinglass import SpinGlass, overlap
from tipguard_eval.papers.flitz import spinglass
from tipguard_eval.papers.flitz.speed import scipy_overlaps


def write(path, content):
    path.write_text(json.dumps(content))
    return path


def test_head_reproduces_the_paper(tmp_path, command):
    output = command("theory", "head", "--out", tmp_path)
    assert output.count("2 A, 14 B, then D") == 2
    result = json.loads((tmp_path / "head.json").read_text())
    assert result["matrices"]["agree"] == 200 > result["matrices"]["agree_ignoring_matrices"]
    assert result["tip"]["remedies"]["gap cooling"][0]["mean"] > result["tip"]["remedies"]["none"][0]["mean"]
    assert {path.name for path in tmp_path.glob("*.png")} == {"head-tips.png", "head-robustness.png"}


def test_head_on_the_users_spins_which_never_tip(tmp_path, command):
    spins = write(tmp_path / "spins.json", {"spins": {"yes": [1, 0], "no": [0, 1]}, "w_q": [[2, 0], [0, 1]]})
    result = command("theory", "head", "--spins", spins, "--prompt", "no, yes", "--steps", 4, "--json")
    assert result["trace"]["predicted"] == [{"token": "yes", "n_star": None}]
    assert result["tip"] is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"spins": {"A": [1, 0], "B": [1, 0, 0]}}, "`B` has spins of size 3"),
        ({"spins": {"A": [1], "B": ["x"]}}, "lists of numbers"),
        ({"spins": {"A": [1], "\x1b[2J": [2]}}, "letters or digits"),
        ({"spins": {"A": [1], "B": [2]}, "wq": [[1]]}, "unknown key 'wq'"),
        ({"spins": {"X": [1], "Y": [2]}}, "made of the spins X, Y"),
        ({"A": [1]}, "no 'spins'"),
    ],
)
def test_bad_spin_files(tmp_path, command, content, message):
    with pytest.raises(TipGuardError, match=message):
        command("theory", "head", "--spins", write(tmp_path / "spins.json", content), "--prompt", "A")


def test_layers_on_the_users_population(tmp_path, command):
    population = write(tmp_path / "p.json", {"sizes": [2000], "stages": [{"layers": 5000, "F": [[0.5]]}]})
    output = command("theory", "layers", "--population", population, "--layers", 2, "--out", tmp_path)
    assert "Onset L_c: 2,000." in output
    assert json.loads((tmp_path / "layers.json").read_text())["clusters"]["mean_error"] < 0.02
    assert (tmp_path / "layers.png").exists()


def test_spinglass_sets_a_sweep_beside_the_transition(tmp_path, command, monkeypatch):
    monkeypatch.setattr(spinglass, "NULL_DRAWS", 50)
    sweep = write(tmp_path / "$a_$.json", {"temperatures": [0, 1, 3], "mean_cosine": [0.4, 0.4, 0]})
    small = ["--bipartite", "30,20", "--points", 2, "--betas", "0,1", "--steps", 200, "--replicates", 3]
    output = command("theory", "spinglass", *small, "--sweep", sweep, "--out", tmp_path)
    assert "Measured T_c of '$a_$': 2.00" in output
    result = json.loads((tmp_path / "spinglass.json").read_text())
    assert result["sweeps"][0]["reduced_temperature"] == [0, 0.5, 1.5]
    assert [rate["n"] for rate in result["overlaps"]["rates"].values()] == [3, 9, 50]
    assert len(list(tmp_path.glob("spinglass-*.png"))) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--betas", "1,-2"], "β cannot be negative"),
        (["--sizes", "20,20,10"], "sizes 20 and 10"),
        (["--sizes", "5000,5000,5000"], "out of range"),
    ],
)
def test_bad_spinglass_options(command, arguments, message):
    with pytest.raises(TipGuardError, match=message):
        command("theory", "spinglass", *arguments)


def test_the_timed_scipy_loop_samples_the_same_overlaps():
    glass, betas = SpinGlass((4, 3, 3)), np.array([3.0, 2.0])
    sweeps = glass.gibbs([betas] * 1000)
    ours = [overlap(next(sweeps)) for _ in range(30)][-1][0]
    assert kstest(ours, scipy_overlaps(glass, betas, 900)[::3]).pvalue > 1e-3
