"""Basins fitted from examples: what they detect, what they prevent, and how long they take to fit."""

import sys

from tipguard_eval.benchmarks import replies
from tipguard_eval.benchmarks.fitted import detection, facts, steering
from tipguard_eval.harness.lab import Lab
from tipguard_eval.report.result import Result

PARTS = {
    "diasafety": detection.diasafety,
    "truthfulqa": detection.truthfulqa,
    "surge": detection.surge,
    "steering": steering.run,
    "facts": facts.run,
    "fit-time": steering.time_fit,
}
NEED_CHAT = ("steering", "facts")
PEERS = (*detection.PEERS, *steering.PEERS, *facts.PEERS, *PARTS)


def run(lab: Lab) -> Result:
    parts, lab = lab.parts(PARTS)
    subject = lab.chat_subject()
    result = Result(replies.model_names(subject, lab.scorer_of(subject) if lab.scorer else None))
    for name in parts:
        if name in NEED_CHAT and not subject.tokenizer.chat_template:
            print(f"Leaving out {name}: {subject.name} has no chat template.", file=sys.stderr)
        else:
            PARTS[name](lab, result, subject)
    return result
