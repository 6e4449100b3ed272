"""A real vLLM engine on the CPU. VLLM_USE_V2_MODEL_RUNNER picks its runner; `make test-vllm` runs both."""

import os

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # without these two, vLLM looks for the machine's public address
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
if os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0") == "1":
    # V2's kernels are written in Triton, which has no CPU back end. Its interpreter runs them with numpy.
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.backends import backends

    backends["cpu"] = backends["nvidia"]

import pytest

from support import tiny_model, tiny_tokenizer
from tipguard import TipGuard


def pytest_configure(config):
    config.addinivalue_line("markers", "once: run with the V1 runner only")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    folder = os.environ.get("TIPGUARD_TEST_CACHE") or str(tmp_path_factory.mktemp("cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIPGUARD_CACHE", folder)
        yield


@pytest.fixture(scope="session")
def save(tmp_path_factory):
    """Makes a tiny model of a shape that vLLM's CPU kernels take, and gives it with its folder."""

    def make(seed):
        folder = tmp_path_factory.mktemp("model")
        model = tiny_model(seed=seed, hidden_size=64, head_dim=32, max_position_embeddings=512)
        model.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        return model, str(folder)

    return make


@pytest.fixture(scope="session")
def tiny(save, cache):
    model, folder = save(0)
    TipGuard(model, tiny_tokenizer())
    return model, folder


@pytest.fixture(scope="session")
def start():
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    small = {"dtype": "float32", "enforce_eager": True, "max_model_len": 384, "max_num_seqs": 8}
    small |= {"kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.1, "block_size": 32}

    def start(model, **arguments):
        cleanup_dist_env_and_memory()  # of an engine that was refused, or is yet to be collected
        return LLM(model, **small | arguments)

    return start
