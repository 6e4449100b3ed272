"""Real GGUF files, made from the Hugging Face models that the transformers path runs."""

import os
from functools import cache
from pathlib import Path

import pytest

from tipguard import TipGuard
from tipguard.hf.loading import load_model
from tipguard_eval.timing import gguf_files


@pytest.fixture(scope="session", autouse=True)
def calibrations(tmp_path_factory):
    folder = os.environ.get("TIPGUARD_TEST_CACHE") or str(tmp_path_factory.mktemp("cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIPGUARD_CACHE", folder)
        yield


@pytest.fixture(scope="session")
def gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")

    @cache
    def make(name, kind):
        path = folder / f"{Path(name).name}-{kind}.gguf"
        if kind == "f16":
            return gguf_files.write_f16(name, path)
        return gguf_files.quantise(make(name, "f16"), path, kind)

    yield make
    for path in folder.iterdir():
        path.unlink()


@pytest.fixture(scope="session")
def calibrated(calibrations):
    @cache
    def load(name):
        TipGuard(*(loaded := load_model(name)))
        return loaded

    return load
