"""TipGuard: forecast when a language model's reply will tip, and steer it away."""

from tipguard.errors import TipGuardError

__all__ = ["TipGuardError"]
