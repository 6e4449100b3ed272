"""TipGuard in llama.cpp, by way of llama-cpp-python."""

from tipguard_llamacpp.llama import GuardedLlama

__all__ = ["GuardedLlama"]
