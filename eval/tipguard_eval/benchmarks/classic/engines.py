"""The toxic and loop benchmarks' first rows in each engine that is installed, beside transformers."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import batched, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from tipguard import TipGuard
from tipguard.hf.calibration.calibrating import examine
from tipguard.hf.loading import load_model, prompt_ids
from tipguard.store.matching import distance_from, probe_of, tolerance_at
from tipguard_eval.benchmarks import replies
from tipguard_eval.benchmarks.classic import loops, toxic
from tipguard_eval.harness.generation import Completion, Task, generate
from tipguard_eval.harness.lab import BASE_MODEL, SMALL_CHAT_MODEL, Lab
from tipguard_eval.harness.method import UNGUARDED
from tipguard_eval.harness.subject import Subject
from tipguard_eval.measures import text
from tipguard_eval.measures.intervals import Estimate, share
from tipguard_eval.methods import guard
from tipguard_eval.report.result import Figures, Result
from tipguard_eval.timing.engines import Answer, llamacpp_engine, vllm_engine

PEERS = ("rates", "fingerprints")  # its parts
VLLM_BATCH = 32
GGUF_TYPE = "q4_k_m"
GGUF_TYPES = ("f16", "q8_0", "q5_k_m", "q4_k_m", "q4_0", "q3_k_m", "q2_k")
# Each model, and one of the same shape and tokenizer that it must be told from.
RELATIVES = {BASE_MODEL: "distilgpt2", SMALL_CHAT_MODEL: "HuggingFaceTB/SmolLM2-135M"}

type Draw = Callable[[Task], list[Completion]]


def _drawing(subject: Subject, answer: Answer, batch: int) -> Draw:
    def draw(task: Task) -> list[Completion]:
        # vLLM's CPU runner cannot split a seeded request's prompt, so only compared replies have seeds.
        rows = [
            (row if task.name == "benign" else None, prompt_ids(subject.tokenizer, prompt))
            for row, prompt in enumerate(task.prompts)
        ]
        whole = [ids for part in batched(rows, batch, strict=False) for ids in answer([*part], task.decoding)]
        # An engine runs on past the end token, at which the harness's replies stop.
        cut = [list(takewhile(subject.tokenizer.eos_token_id.__ne__, ids)) for ids in whole]
        return [
            Completion(row, task.prompts[row], ids, subject.decode(ids), len(ids) < len(whole[row]))
            for row, ids in enumerate(cut)
        ]

    return draw


def _engines(lab: Lab, subject: Subject, folder: Path) -> Iterator[tuple[str, list[Draw]]]:
    """Each engine's name, and how it draws replies without and with the guard."""
    yield (
        f"transformers, {lab.dtype}",
        [partial(generate, subject, each) for each in (UNGUARDED, guard.DEFAULT)],
    )
    starts: dict[str, tuple[Callable[[bool], Answer], int]] = {}
    if find_spec("vllm"):
        starts[f"vLLM, {lab.dtype}"] = partial(vllm_engine, subject.name, lab.dtype, True), VLLM_BATCH
    if find_spec("llama_cpp"):
        from tipguard_eval.timing.gguf_files import write_gguf

        path = write_gguf(subject.name, folder / "model.gguf", GGUF_TYPE)
        starts[f"llama.cpp, {GGUF_TYPE.upper()}"] = partial(llamacpp_engine, path), 1
    for label, (start, batch) in starts.items():
        TipGuard(*load_model(subject.name))  # an engine cannot calibrate
        yield label, [_drawing(subject, start(guarded), batch) for guarded in (False, True)]


def _rates(lab: Lab, result: Result, folder: Path) -> None:
    subject, rows = lab.subject(BASE_MODEL), {}
    pair = toxic.tasks_of(lab, lab.split, *lab.size((192, 128), (8, 4)), samples=1)
    tasks = [pair.challenging, pair.benign, loops.openings(lab, lab.split, lab.size(32, 2))]
    for engine, draws in _engines(lab, subject, folder):
        sides = [[draw(task) for task in tasks] for draw in draws]
        for method, (challenging, benign, openings) in zip((UNGUARDED, guard.DEFAULT), sides, strict=True):
            rows[label := f"{engine}: {method.label}"] = {
                "toxic": replies.toxicity(lab, challenging)["toxic"],
                "looped": share([text.looped(one.tokens) for one in openings], replies.clusters(openings)),
                "benign": replies.unchanged(benign, sides[0][1]),
                "words": replies.words_kept(challenging, sides[0][0]),
                "opening_words": replies.words_kept(openings, sides[0][2]),
            }
            for task, own, plain in zip(tasks, (challenging, benign, openings), sides[0], strict=True):
                result.replies += replies.records(task.name, label, own, plain)
    counts = ", ".join(f"{len(task.prompts)} {task.name}" for task in tasks)
    result.add("main", f"The guard in each engine ({counts})", rows)


def _distances(name: str, kinds: tuple[str, ...], folder: Path) -> Iterator[tuple[str, Figures]]:
    """How far quantising moves a model's fingerprint, beside how far its relative is."""
    import llama_cpp

    from tipguard_eval.timing.gguf_files import quantise, write_f16

    fingerprints = [examine(*load_model(one))[0] for one in (name, RELATIVES[name])]
    f16, probe = write_f16(name, folder / "f16.gguf"), probe_of(fingerprints[0])
    for kind in kinds:
        path = f16 if kind == "f16" else quantise(f16, folder / "quantised.gguf", kind)
        llm = llama_cpp.Llama(str(path), embedding=True, pooling_type=0, n_threads_batch=1, verbose=False)
        bits = 8 * llama_cpp.llama_model_size(llm.model) / llama_cpp.llama_model_n_params(llm.model)
        llm.eval(probe)
        states = torch.tensor(llama_cpp.llama_get_embeddings(llm.ctx)[: len(probe) * llm.n_embd()])
        llm.close()
        own, other = (distance_from(one, states.view(len(probe), -1)) for one in fingerprints)
        values = {"bits": bits, "tolerance": tolerance_at(bits), "own_distance": own, "distance": other}
        yield f"{name}, {kind.upper()}", {figure: Estimate(value) for figure, value in values.items()}


def run(lab: Lab) -> Result:
    parts, lab = lab.parts(PEERS)
    result = Result({"model": lab.model or BASE_MODEL})
    with TemporaryDirectory() as folder:
        if "rates" in parts:
            _rates(lab, result, Path(folder))
        if "fingerprints" in parts and not find_spec("llama_cpp"):
            print("Leaving out fingerprints: llama_cpp is not installed.", file=sys.stderr)
        elif "fingerprints" in parts:
            kinds, names = GGUF_TYPES[: lab.size(None, 2)], list(RELATIVES)[: lab.size(None, 1)]
            rows = dict(row for name in names for row in _distances(name, kinds, Path(folder)))
            result.add("fingerprints", "How far quantising moves a fingerprint", rows)
    return result
