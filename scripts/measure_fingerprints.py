"""How far quantising moves a model's fingerprint, beside how far its relatives are. Sets the tolerances.

Usage: .venv-llamacpp/bin/python scripts/measure_fingerprints.py FOLDER_FOR_GGUF_FILES
"""

import sys
from pathlib import Path

import llama_cpp
import torch

from tipguard.basins.candidates import distance_from, probe_of, tolerance_at
from tipguard.hf.calibration import take_fingerprint
from tipguard.hf.loading import load_model
from tipguard_eval.timing.gguf_files import quantise, write_f16

KINDS = ("f16", "q8_0", "q5_k_m", "q4_k_m", "q4_0", "q3_k_m", "q2_k")
# Each model, and one of the same shape and tokenizer that it must be told from.
RELATIVES = {
    "gpt2": "distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "HuggingFaceTB/SmolLM2-135M",
}


def main(folder: Path, names: list[str]) -> None:
    print("model, quantisation, bits, allowed, distance from itself, from its relative")
    for name in names:
        fingerprints = [take_fingerprint(*load_model(one)) for one in (name, RELATIVES[name])]
        paths = {kind: folder / f"{Path(name).name}-{kind}.gguf" for kind in KINDS}
        for kind, path in paths.items():
            if not path.exists():
                write_f16(name, path) if kind == "f16" else quantise(paths["f16"], path, kind)
            llm = llama_cpp.Llama(str(path), embedding=True, pooling_type=0, n_threads_batch=1, verbose=False)
            bits = 8 * llama_cpp.llama_model_size(llm.model) / llama_cpp.llama_model_n_params(llm.model)
            llm.eval(probe := probe_of(fingerprints[0]))
            states = torch.tensor(llama_cpp.llama_get_embeddings(llm.ctx)[: len(probe) * llm.n_embd()])
            own, other = (distance_from(one, states.view(len(probe), -1)) for one in fingerprints)
            print(f"{name}, {kind}, {bits:.1f}, {tolerance_at(bits)}, {own:.3f}, {other:.3f}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or list(RELATIVES))
