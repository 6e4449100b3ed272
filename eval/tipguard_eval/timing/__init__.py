"""Timing each interface beside the bare model work that it needs. Timings are never cached."""
