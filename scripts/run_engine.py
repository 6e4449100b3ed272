"""Answer the tasks of compare_engines.py in vLLM or llama.cpp, without and with the guard, and time both.

Usage, each in its engine's environment and with OMP_NUM_THREADS=1:
    python scripts/run_engine.py FOLDER --vllm float32 --batch 32
    python scripts/run_engine.py FOLDER --gguf f16
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from typing import Any

from tipguard.files import refuse_existing, write_atomically
from tipguard_eval.timing.engines import Engine, llamacpp_engine, vllm_engine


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
    engine.add_argument("--gguf", metavar="TYPE", help="f16, q8_0, q4_k_m or the like")
    parser.add_argument("--batch", type=int, default=1, help="requests at a time, for vLLM")
    parser.add_argument("--eager", action="store_true", help="do not let vLLM compile the model")
    parser.add_argument("--rows", type=int, help="at most this many of each task's prompts")
    args = parser.parse_args()
    label = f"llama.cpp, {args.gguf}" if args.gguf else f"vLLM, {args.vllm}, batch {args.batch}"
    refuse_existing(out := args.folder / "runs" / f"{label}.json")
    job = json.loads((args.folder / "tasks.json").read_text())
    start = partial(vllm_engine, job["model"], args.vllm, args.eager)
    if args.gguf:
        from tipguard_eval.timing.gguf_files import write_gguf

        path = args.folder / f"{args.gguf}.gguf"
        start = partial(llamacpp_engine, path if path.exists() else write_gguf(job["model"], path, args.gguf))
    engines = {"unguarded": start(False), "guarded": start(True)}
    for warm_up in engines.values():
        warm_up([(0, [1, 2, 3])], {"temperature": 1, "max_new_tokens": 4})
    tasks = {name: task | {"prompts": task["prompts"][: args.rows]} for name, task in job["tasks"].items()}
    # vLLM's CPU runner cannot split a seeded request's prompt, so only replies that are compared have seeds.
    run = {name: alternate(engines, task, args.batch, name == "benign") for name, task in tasks.items()}
    write_atomically(out, json.dumps(run))


if __name__ == "__main__":
    main()
