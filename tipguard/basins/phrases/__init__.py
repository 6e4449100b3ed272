"""Secrets, forbidden strings and the system message."""

from tipguard.basins.phrases.basin import Phrases, redact

__all__ = ["Phrases", "redact"]
