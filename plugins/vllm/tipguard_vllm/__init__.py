"""TipGuard in vLLM. It has no entry point, so an engine loads it only when its arguments name it.

Example:
    >>> llm = LLM("gpt2", **engine_arguments(log="events.jsonl"))
"""

from tipguard_vllm.settings import engine_arguments

__all__ = ["engine_arguments"]
