"""TipGuard in llama.cpp, by way of llama-cpp-python."""

from tipguard.errors import naming_extras

with naming_extras():
    from tipguard_llamacpp.llama import GuardedLlama

__all__ = ["GuardedLlama"]
