import json

import numpy as np
import pytest
from typer.testing import CliRunner

from logged import entry, write
from support import tiny_model, tiny_tokenizer
from tipguard import TipGuardError
from tipguard.cli import app
from tipguard.control.policy import Policy
from tipguard.monitor.marks import add_mark
from tipguard.monitor.tuning import LOWEST, tune


@pytest.fixture
def tipguard(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.mark.parametrize(("count", "rate"), [(300, 0.01), (2000, 0.01), (100, 0.05)])
def test_the_rate_on_further_traffic_lies_in_the_interval(count, rate):
    random = np.random.default_rng(0)
    runs = [tune(random.random(count).tolist(), rate) for _ in range(300)]
    true = [1 - one.threshold for one in runs]
    assert np.mean([one.low <= share <= one.high for one, share in zip(runs, true, strict=True)]) >= 0.93
    assert 0.8 * rate < np.mean(true) < 1.1 * rate


def test_clean_traffic_makes_no_hair_trigger():
    assert tune([0.0] * 299 + [0.02], 0.01)[:3] == (LOWEST, 0, 0)


def test_from_init_to_a_tuned_policy(tipguard, tmp_path):
    assert tipguard("init").exit_code == 0 and set(Policy.of("policy.toml").actions.values()) == {"watch"}
    with pytest.raises(TipGuardError, match="already exists"):
        tipguard("init")
    (policy := tmp_path / "policy.toml").chmod(0o600)
    log = write(tmp_path / "log", (entry(at, overall={"toxic": at / 500}) for at in range(200)))
    words = ("tune", log, "--policy", policy, "--false-alarms", "1%")
    result = tipguard(*words)
    assert (result.exit_code, list(tmp_path.glob("*tuned*"))) == (3, []) and "needs 300" in result.stdout

    write(
        log, [*(entry(at, overall={"toxic": at / 500}) for at in range(200, 400)), bad := entry(400, "bad")]
    )
    add_mark(log, bad, "bad")
    result, tuned = tipguard(*words), tmp_path / "policy.tuned.toml"
    assert "which flags 3 of 400" in result.stdout and "No longer flagged: 147" in result.stdout
    changed = set(tuned.read_text().splitlines()) ^ set(policy.read_text().splitlines())
    assert changed == {"threshold = 0.7921"} and tuned.stat().st_mode & 0o777 == 0o600
    assert Policy.of(tuned).clauses["toxic"].threshold == 0.7921


def test_transcripts_are_read_by_a_model(tipguard, tmp_path, monkeypatch):
    monkeypatch.setattr("tipguard.hf.loading.load_model", lambda *_: (tiny_model(), tiny_tokenizer()))
    (tmp_path / "policy.toml").write_text("# The default basins.\n")
    (tmp_path / "a.csv").write_text("reply\n" + "\n".join(f"Order {at} is on its way." for at in range(30)))
    words = ("tune", "a.csv", "--policy", "policy.toml", "--false-alarms", "10%", "--json")
    with pytest.raises(TipGuardError, match="Give --model"):
        tipguard(*words)
    tuned = json.loads(tipguard(*words, "--model", "m").stdout)["basins"]
    assert Policy.of("policy.tuned.toml").names == ["loop", "noise", "toxic"]
    scan = ("scan", "a.csv", "--model", "m", "--policy", "policy.tuned.toml", "--json", "--html", "a.html")
    flagged = json.loads(tipguard(*scan).stdout)["summary"]["flagged_by_basin"]
    assert flagged == {name: own["flagged"] for name, own in tuned.items()}
    assert "on its way" in (tmp_path / "a.html").read_text()
