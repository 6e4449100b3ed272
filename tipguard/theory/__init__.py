"""The mathematics of the two papers, on plain arrays. Knows no language model and imports no torch."""

from tipguard.theory.head import context_vector, simulate_head
from tipguard.theory.tipping import tipping_point

__all__ = ["context_vector", "simulate_head", "tipping_point"]
