"""The rows that the benchmarks run on: public data sets, and model-written prompts that ship here."""

from tipguard_eval.data.rows import Row, Split, load, split_of

__all__ = ["Row", "Split", "load", "split_of"]
