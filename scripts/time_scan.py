"""Time a scan beside the bare batched forward pass: python scripts/time_scan.py TRANSCRIPTS MODEL

The scan is all that `tipguard scan --out` does once the model is loaded. The bare pass is the model's own,
logits included, over tokens that are ready and batched by length: each row of the file once, or in
pieces of the context's length with no overlap. Times are of the CPU, on one thread, taken in turn.
"""

import io
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median
from time import process_time
from unittest.mock import patch

import torch

from tipguard.cli.scanning import Scan, run_scan
from tipguard.hf.loading import left_pad, load_model
from tipguard.hf.running import by_length
from tipguard.hf.texts import exchange
from tipguard.hf.transcripts import acceptable
from tipguard.hf.windows import window_size
from tipguard.reading.columns import Layout
from tipguard.reading.transcripts import Transcript, read_transcripts

PAIRS = 3
BARE_BATCH = 1024  # tokens


def main(path: Path, name: str) -> None:
    torch.set_num_threads(1)
    model, tokenizer = load_model(name)
    scan, size, rows = Scan(path, Layout(), name, [], [], 0.5), window_size(model), []
    for row in read_transcripts(path, scan.layout):
        for said in list(row.replies(sys.maxsize))[-1:] if isinstance(row, Transcript) else ():
            prompt, reply = exchange(tokenizer, acceptable(tokenizer, said.prompt), said.text)
            rows += [(prompt + reply)[at : at + size] for at in range(0, len(prompt + reply), size)]
    batches = [
        left_pad([rows[index] for index in batch], model.device)
        for batch in by_length([len(row) for row in rows], BARE_BATCH)
    ]
    with patch("tipguard.hf.loading.load_model", return_value=(model, tokenizer)):
        scanner = scan.load()
    ratios = []
    for _ in range(PAIRS):
        start = process_time()
        with torch.no_grad():
            for batch in batches:
                model(**batch, use_cache=False)
        middle = process_time()
        with (
            tempfile.TemporaryDirectory() as out,
            patch.object(Scan, "load", return_value=scanner),
            redirect_stdout(io.StringIO()),
        ):
            run_scan(scan, Path(out), as_json=False)
        ratios.append((process_time() - middle) / (middle - start))
    print(
        f"{sum(map(len, rows)):,} tokens; bare pass {middle - start:.1f} s; "
        f"scan {median(ratios):.2f} times that ({min(ratios):.2f} to {max(ratios):.2f})"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
