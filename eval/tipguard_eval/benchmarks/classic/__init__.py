"""Continuations, answers and temperatures: the benchmarks that other decoding methods report."""
