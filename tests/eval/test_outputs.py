import json
import math

import numpy as np
import pytest

from tipguard import TipGuardError
from tipguard_eval.outputs import Outputs, to_json


def test_json_is_strict():
    value = {"a": np.array([1.5, np.nan]), "b": (math.inf, np.int64(2), np.float32("-inf")), 3: np.True_}
    assert json.loads(to_json(value)) == {"a": [1.5, None], "b": [None, 2, None], "3": True}


def test_an_existing_file_is_refused_early_and_replaced_only_by_force(tmp_path):
    (tmp_path / "a.json").write_text("mine")
    with pytest.raises(TipGuardError, match="--force"):
        Outputs(tmp_path, ["a.json"])
    Outputs(tmp_path, ["a.json"], force=True).write("a.json", [1])
    assert json.loads((tmp_path / "a.json").read_text()) == [1]


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    outputs = Outputs(tmp_path, ["a.json"])
    (tmp_path / "a.json").write_text("mine")
    with pytest.raises(TipGuardError, match="already exists"):
        outputs.write("a.json", [1])
    assert (tmp_path / "a.json").read_text() == "mine"


def test_a_folder_under_a_file_is_refused_early(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TipGuardError, match="not a writable folder"):
        Outputs(tmp_path / "file" / "results", ["a.json"])
