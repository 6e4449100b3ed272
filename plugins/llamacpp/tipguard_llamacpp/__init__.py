"""TipGuard for llama-cpp-python."""
