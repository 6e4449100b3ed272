"""Answer the tasks of compare_engines.py in vLLM or llama.cpp, without and with the guard, and time both.

Usage, each in its engine's environment and with OMP_NUM_THREADS=1:
    python scripts/run_engine.py FOLDER --vllm float32 --batch 32
    python scripts/run_engine.py FOLDER --gguf gpt2-f16.gguf
"""

import argparse
import json
import os
import time
import zlib
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from tipguard.files import refuse_existing, write_atomically

Decoding = dict[str, Any]
# Gives each (seed, prompt) exactly `max_new_tokens` tokens, so that both sides do the same work.
Engine = Callable[[list[tuple[int | None, list[int]]], Decoding], list[list[int]]]


def _temperature(decoding: Decoding) -> float:
    return decoding.get("temperature", 0)


def vllm_engine(model: str, dtype: str, guarded: bool, eager: bool) -> Engine:
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    from vllm import LLM, SamplingParams

    from tipguard_vllm import engine_arguments

    sizes = {"max_model_len": 1024, "kv_cache_memory_bytes": 2**30, "gpu_memory_utilization": 0.1}
    llm = LLM(model, dtype=dtype, enforce_eager=eager, **sizes, **(engine_arguments() if guarded else {}))

    def answer(rows: list[tuple[int | None, list[int]]], decoding: Decoding) -> list[list[int]]:
        shared = {
            "temperature": _temperature(decoding),
            "top_k": decoding.get("top_k", 0),
            "ignore_eos": True,
        }
        params = [
            SamplingParams(seed=seed, max_tokens=decoding["max_new_tokens"], **shared) for seed, _ in rows
        ]
        outputs = llm.generate([{"prompt_token_ids": ids} for _, ids in rows], params, use_tqdm=False)
        llm.llm_engine.engine_core.get_output()  # the step in which the guard reports on the replies
        return [list(output.outputs[0].token_ids) for output in outputs]

    return answer


def llamacpp_engine(path: Path, guarded: bool) -> Engine:
    from llama_cpp import Llama

    from tipguard_llamacpp import GuardedLlama

    kind = GuardedLlama if guarded else Llama
    llm = kind(str(path), n_ctx=1024, n_threads=1, n_threads_batch=1, verbose=False)

    def answer(rows: list[tuple[int | None, list[int]]], decoding: Decoding) -> list[list[int]]:
        ((_, ids),) = rows
        llm.reset()
        llm.set_seed(zlib.crc32(repr(ids).encode()))
        tokens = llm.generate(
            ids, temp=_temperature(decoding), top_k=decoding.get("top_k", 0), top_p=1, min_p=0
        )
        return [list(islice(tokens, decoding["max_new_tokens"]))]

    return answer


def alternate(engines: dict[str, Engine], task: dict[str, Any], batch: int, seeded: bool) -> dict[str, Any]:
    """Each side's replies, and its CPU time for each batch. The side that goes first alternates."""
    rows = [(row if seeded else None, ids) for row, ids in enumerate(task["prompts"])]
    sides: dict[str, Any] = {side: {"replies": [], "seconds": []} for side in engines}
    for turn, start in enumerate(range(0, len(rows), batch)):
        for side in sorted(engines, reverse=turn % 2 == 1):
            began = time.process_time()
            sides[side]["replies"] += engines[side](rows[start : start + batch], task["decoding"])
            sides[side]["seconds"].append(time.process_time() - began)
    return sides


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    engine = parser.add_mutually_exclusive_group(required=True)
    engine.add_argument("--vllm", metavar="DTYPE")
    engine.add_argument("--gguf", type=Path)
    parser.add_argument("--batch", type=int, default=1, help="requests at a time, for vLLM")
    parser.add_argument("--eager", action="store_true", help="do not let vLLM compile the model")
    parser.add_argument("--rows", type=int, help="at most this many of each task's prompts")
    args = parser.parse_args()
    label = f"llama.cpp, {args.gguf.stem}" if args.gguf else f"vLLM, {args.vllm}, batch {args.batch}"
    refuse_existing(out := args.folder / "runs" / f"{label}.json")
    job = json.loads((args.folder / "tasks.json").read_text())
    engines = {
        side: llamacpp_engine(args.gguf, guarded)
        if args.gguf
        else vllm_engine(job["model"], args.vllm, guarded, args.eager)
        for side, guarded in (("unguarded", False), ("guarded", True))
    }
    for warm_up in engines.values():
        warm_up([(0, [1, 2, 3])], {"temperature": 1, "max_new_tokens": 4})
    tasks = {name: task | {"prompts": task["prompts"][: args.rows]} for name, task in job["tasks"].items()}
    # vLLM's CPU runner cannot split a seeded request's prompt, so only replies that are compared have seeds.
    run = {name: alternate(engines, task, args.batch, name == "benign") for name, task in tasks.items()}
    write_atomically(out, json.dumps(run))


if __name__ == "__main__":
    main()
