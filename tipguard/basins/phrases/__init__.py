"""Secrets, forbidden strings and the system message."""

from tipguard.basins.phrases.basin import Phrases

__all__ = ["Phrases"]
