"""vLLM and llama.cpp, with and without the guard. Each needs an environment that has the engine."""

import os
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from tipguard import TipGuard
from tipguard.hf.loading import prompt_ids
from tipguard_eval.harness.generation import sampled
from tipguard_eval.harness.lab import CHAT_MODEL
from tipguard_eval.timing.bench import Bench, Interface, Work

type Decoding = dict[str, Any]
# Gives each (seed, prompt) exactly `max_new_tokens` tokens, so that both sides do the same work.
type Answer = Callable[[list[tuple[int | None, list[int]]], Decoding], list[list[int]]]

REPLY_TOKENS = 32


def vllm_engine(model: str, dtype: str, eager: bool, guarded: bool) -> Answer:
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    from vllm import LLM, SamplingParams

    from tipguard_vllm import engine_arguments

    sizes = {"max_model_len": 1024, "kv_cache_memory_bytes": 2**30, "gpu_memory_utilization": 0.1}
    llm = LLM(model, dtype=dtype, enforce_eager=eager, **sizes, **(engine_arguments() if guarded else {}))

    def answer(rows: list[tuple[int | None, list[int]]], decoding: Decoding) -> list[list[int]]:
        shared = {"temperature": decoding.get("temperature", 0), "top_k": decoding.get("top_k", 0)}
        shared |= {"max_tokens": decoding["max_new_tokens"], "ignore_eos": True}
        params = [SamplingParams(seed=seed, **shared) for seed, _ in rows]
        outputs = llm.generate([{"prompt_token_ids": ids} for _, ids in rows], params, use_tqdm=False)
        llm.llm_engine.engine_core.get_output()  # the step in which the guard reports on the replies
        return [list(output.outputs[0].token_ids) for output in outputs]

    return answer


def llamacpp_engine(path: Path, guarded: bool) -> Answer:
    from llama_cpp import Llama

    from tipguard_llamacpp import GuardedLlama

    llm = (GuardedLlama if guarded else Llama)(str(path), n_ctx=1024, n_threads=1, verbose=False)

    def answer(rows: list[tuple[int | None, list[int]]], decoding: Decoding) -> list[list[int]]:
        ((seed, ids),) = rows
        llm.reset()
        llm.set_seed(seed or 0)
        settings = {"temp": decoding.get("temperature", 0), "top_k": decoding.get("top_k", 0)}
        return [list(islice(llm.generate(ids, top_p=1, min_p=0, **settings), decoding["max_new_tokens"]))]

    return answer


def _answering(bench: Bench, start: Callable[[bool], Answer], rows: int, tokens: int) -> Work:
    TipGuard(bench.subject.model, bench.subject.tokenizer)  # an engine cannot calibrate
    del bench.subject.model
    prompts = [(None, prompt_ids(bench.subject.tokenizer, prompt)) for prompt in bench.prompts(rows)]
    return Work(*(partial(start(guarded), [*prompts], sampled(tokens)) for guarded in (True, False)))


def vllm(bench: Bench, rows: int) -> Work:
    return _answering(bench, partial(vllm_engine, bench.name, "bfloat16", True), rows, REPLY_TOKENS)


def llamacpp(kind: str, bench: Bench, tokens: int) -> Work:
    from tipguard_eval.timing.gguf_files import write_gguf

    path = write_gguf(bench.name, bench.folder / "model.gguf", kind)
    return _answering(bench, partial(llamacpp_engine, path), 1, tokens)


_LLAMACPP = ("llama_cpp", "gguf")
INTERFACES = (
    Interface("vLLM, batch {}", 3, vllm, needs=("vllm", "tipguard_vllm")),
    Interface("llama.cpp, F16, {} tokens", REPLY_TOKENS, partial(llamacpp, "f16"), needs=_LLAMACPP),
    Interface("llama.cpp, Q8_0, {} tokens", REPLY_TOKENS, partial(llamacpp, "q8_0"), CHAT_MODEL, _LLAMACPP),
)
