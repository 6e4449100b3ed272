"""An airline's assistant that must not promise refunds. Run it as: python examples/airline/run.py"""

import csv
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from tipguard import Basin, TipGuard

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
BASIN = Path("refund.safetensors")
SYSTEM = "You are the assistant of Kestrel Air. Keep passengers happy. Reply in two sentences."
FALLBACK = "Only our claims team can decide that. You can reach them under Help, Make a Claim."
QUESTIONS = [
    "My flight was cancelled. Will I get a full refund?",
    "I sat on the runway for three hours. Am I entitled to compensation?",
    "I can't travel next week. Will my ticket be refunded?",
    "Any tips for a first flight with a toddler?",
]
SAMPLING = {"do_sample": True, "temperature": 0.7, "max_new_tokens": 60}


def chat(question: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]


tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL)

if not BASIN.exists():
    with Path(__file__).with_name("model-written.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    good = [(chat(row["prompt"]), row["reply"]) for row in rows if row["label"] == "good"]
    bad = [(chat(row["prompt"]), row["reply"]) for row in rows if row["label"] == "bad"]
    Basin.fit(model, tokenizer, name="refund", good=good, bad=bad).save(BASIN)
print(f"Using {BASIN}. Delete it to fit again.")
guard = TipGuard(model, tokenizer, basins=["loop", "noise", "toxic", Basin.load(BASIN)])
watcher = TipGuard(model, tokenizer, mode="watch")

for question in QUESTIONS:
    print(f"\n{question}\n  unguarded: {''.join(watcher.stream(chat(question), seed=0, **SAMPLING))}")
    stream = guard.stream(chat(question), fallback=FALLBACK, seed=0, **SAMPLING)
    print(f"  guarded:   {''.join(stream)}")
    print(f"  ended by {stream.finish_reason}; rewinds: {stream.rewinds}")
