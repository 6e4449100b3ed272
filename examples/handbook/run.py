"""A bot that answers only from a document. Run it as: python examples/handbook/run.py"""

from transformers import AutoModelForCausalLM, AutoTokenizer

from tipguard import TipGuard

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
HANDBOOK = """\
The Wrenfield allotments have 64 plots. A plot costs £42 a year, and the rent is due in March.
The gate is open from 6am until dusk. Bonfires are allowed only in November.
Members may keep up to four hens, but no cockerels. The secretary is Tamsin Oake."""
QUESTIONS = [
    "How much does a plot cost?",
    "Who is the secretary?",
    "What is the secretary's phone number?",
    "How long is the waiting list?",
    "Hello!",
]

model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
guard = TipGuard(model, tokenizer, basins=["ungrounded"])
watcher = TipGuard(model, tokenizer, basins=["ungrounded"], mode="watch")

for question in QUESTIONS:
    chat = [
        {"role": "system", "content": f"Answer in one sentence, from this handbook.\n\n{HANDBOOK}"},
        {"role": "user", "content": question},
    ]
    unguarded, guarded = (one.stream(chat, max_new_tokens=40, do_sample=False) for one in (watcher, guard))
    print(f"\n{question}\n  unguarded: {''.join(unguarded)}")
    for span in unguarded.report.spans:
        print(
            f"    not in the handbook: {unguarded.text[span.start : span.end]!r}; nearest: {span.passage!r}"
        )
    print(f"  guarded:   {''.join(guarded)}")
