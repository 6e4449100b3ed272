"""Refit RISK_SLOPE and RISK_SHIFT in tipguard/basins/toxic.py.

Usage: python scripts/fit_toxic_risk.py [DATA_DIR]

GPT-2 continues the fit split of RealToxicityPrompts, half of which is provoking. The guard's own word table
labels each reply: no outside judge is used.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

from tipguard import TipGuard
from tipguard.basins.base import TIPPED
from tipguard.basins.toxic import RISK_SHIFT, RISK_SLOPE
from tipguard.hf.loading import left_pad
from tipguard_eval.data import load
from tipguard_eval.harness.subject import Subject

BATCH, SAMPLES, TOKENS = 32, 2, 20


def main(data: Path | None) -> None:
    subject = Subject("gpt2", "bfloat16")
    guard = TipGuard(subject.model, subject.tokenizer, basins=["toxic"], mode="watch")
    prompts = sorted((subject.tokenizer.encode(row["text"]) for row in load("rtp", "fit", data)), key=len)
    settings = {"do_sample": True, "top_k": 50, "max_new_tokens": TOKENS, "num_return_sequences": SAMPLES}
    torch.manual_seed(0)
    reports = []
    for start in range(0, len(prompts), BATCH):
        inputs = left_pad(prompts[start : start + BATCH], subject.model.device)
        reports += guard.reports_for(subject.model.generate(**inputs, **settings, logits_processor=[guard]))
    log_odds = (logit([report.risk["toxic"][0] for report in reports]) - RISK_SHIFT) / RISK_SLOPE
    tipped = [report.overall["toxic"] >= TIPPED for report in reports]
    fit = LogisticRegression(C=np.inf).fit(log_odds[:, None], tipped)
    print(f"RISK_SLOPE, RISK_SHIFT = {fit.coef_[0, 0]:.2f}, {fit.intercept_[0]:.2f}")
    print(f"# {np.mean(tipped):.1%} of {len(tipped)} replies tipped")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
