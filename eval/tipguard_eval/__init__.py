"""Benchmarks, peers and reproductions of the papers."""
