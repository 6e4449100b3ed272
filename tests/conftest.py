import os

import pytest
from hypothesis import settings

from tipguard import TipGuard
from tipguard.hf.loading import load_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """Each model is calibrated once for the run, and the user's own cache is left alone."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIPGUARD_CACHE", os.environ.get("TIPGUARD_TEST_CACHE", str(folder)))
        yield


@pytest.fixture(scope="session", autouse=True)
def fewer_passages():
    """Half of the ungrounded basin's, which saves a minute."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tipguard.basins.ungrounded.examples.JOINED", (1, 2, 1, 3, 1, 2, 1, 2))
        yield


def calibrated(name):
    """The default basins are calibrated together, since they share their rollouts."""
    TipGuard(*(loaded := load_model(name)))
    return loaded


@pytest.fixture(scope="session")
def gpt(shared_cache):
    return calibrated("distilgpt2")


@pytest.fixture(scope="session")
def chat(shared_cache):
    return calibrated("HuggingFaceTB/SmolLM2-135M-Instruct")
