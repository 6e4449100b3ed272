import shutil
from pathlib import Path

import pytest

from support import CALM, RUDE, tiny_model, tiny_tokenizer
from tipguard import TipGuard, TipGuardError
from tipguard.control.policy import Policy
from tipguard.hf.calibration import profile

SECRET = "PLUM-42"
TEXT = f"""fallback = "General."
[basins.loop]
[basins.toxic]
threshold = 0.7
action = "block"
fallback = "Own."
[basins.mine]
file = "refund.safetensors"
[basins.leak]
phrases = ["{SECRET}"]
"""


@pytest.fixture
def folder(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "hf" / "format-1.safetensors", tmp_path / "refund.safetensors")
    return tmp_path


@pytest.mark.parametrize("saved", [TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_file_gives_its_rules(folder, saved):
    (folder / "policy.toml").write_bytes(saved)
    guard = TipGuard(tiny_model(), tiny_tokenizer(), policy=folder / "policy.toml")
    rules = guard._prepared_for("test").replies("cpu").rules
    assert [(rule.name, rule.threshold, rule.fallback) for rule in rules] == [
        ("loop", 0.5, "General."),
        ("toxic", 0.7, "Own."),
        ("mine", 0.5, "General."),
        ("leak", 0.5, "General."),
    ]
    assert [rules[at].action for at in (0, 1, 3)] == ["steer", "block", "block"]
    assert list(guard.score(CALM)[0].overall) == ["loop", "toxic", "mine", "leak"]
    assert SECRET not in repr(guard.policy)


def test_the_short_ways_state_the_same_policy():
    assert Policy.of() == Policy.of({}) == Policy.of(basins=["loop", "noise", "toxic"])
    watched = Policy.of({"basins": {"loop": {"action": "watch"}}})
    assert watched == Policy.of(basins="loop", mode="watch") == Policy.of(basins="loop", strength=0)
    assert Policy.of({"strength": 2}) == Policy.of(strength=2)
    assert Policy.of({"basins": {"loop": {}}}, "toxic") == Policy.of(basins=["loop", "toxic"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[basins.loop]\nthreshhold = 1", r"`basins.loop.threshhold`. Did you mean 'threshold'\?"),
        ("[basin.loop]", r"`basin`. Did you mean 'basins'\?"),
        ("[toxic]", r"Did you mean `basins.toxic`\?"),
        ("[basins.loop]\naction = 'Blok'", r"`basins.loop.action` is 'Blok'. Did you mean 'block'\?"),
        ("[basins.toxix]", r"no basin `toxix`. Did you mean 'toxic'\?"),
        ("[basins.a]\nfile = 'refnd.safetensors'", r"refnd.* Did you mean 'refund.safetensors'\?"),
        ("[basins.loop]\nthreshold = 70", "threshold.*less than or equal to 1"),
        ("[basins.loop]\nthreshold = true", "threshold.*number"),
        ("basins = ['loop']", "must be a table"),
        ("[basins]", "nothing would be guarded"),
        (f"[basins.loop]\nphrases = ['{SECRET}']", "name of another basin"),
        (f"[basins.a]\nfile = 'x'\nphrases = ['{SECRET}']", "both `file` and `phrases`"),
        (f"[basins.a]\nphrases = '{SECRET}'", "phrases.*list"),
        (f"[basins.a]\nphrase = ['{SECRET}']", r"Did you mean 'phrases'\?"),
        (f"[basins.a]\nphrases = [{SECRET}]", "line 2, column 12 is not valid TOML"),
        (f"[basins.'a b']\nphrases = ['{SECRET}']", "name must be"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is(folder, text, message):
    (folder / "policy.toml").write_text(text)
    with pytest.raises(TipGuardError, match=message) as caught:
        Policy.of(folder / "policy.toml")
    assert SECRET not in str(caught.value) and caught.value.__cause__ is None


def test_a_wrong_path_names_the_nearest(folder):
    (folder / "policy.toml").write_text(TEXT)
    with pytest.raises(TipGuardError, match=r"Did you mean 'policy.toml'\?"):
        Policy.of(folder / "polcy.toml")
    with pytest.raises(TipGuardError, match="not its text") as caught:
        Policy.of(TEXT)
    assert SECRET not in str(caught.value)


def test_examples_are_fitted_once_and_again_when_they_change(tmp_path, monkeypatch):
    fits, fit_file, table = [], profile.fit_file, tmp_path / "rude.csv"
    monkeypatch.setattr(profile, "fit_file", lambda *given: fits.append(1) or fit_file(*given))
    monkeypatch.setattr(profile, "calibrate", None)  # no built-in basin is named
    rude = RUDE.replace(",", "").replace('"', "")
    for count, fitted in ((10, 1), (10, 1), (11, 2)):
        table.write_text("good,bad\n" + "".join(f"{CALM} {at}.,{rude} {at}.\n" for at in range(count)))
        policy = {"basins": {"rude": {"examples": table}}}
        guard = TipGuard(tiny_model(), tiny_tokenizer(), policy=policy, cache_dir=tmp_path)
        assert len(fits) == fitted
    good, bad = guard.score([f"{CALM} 3.", f"{rude} 3."])
    assert good.overall["rude"] < 0.5 < bad.overall["rude"]
