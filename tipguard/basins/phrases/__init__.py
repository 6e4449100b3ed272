"""Secrets, forbidden strings and the system message."""

from tipguard.basins.phrases.basin import Phrases, redact
from tipguard.basins.phrases.matching import HIDDEN

__all__ = ["HIDDEN", "Phrases", "redact"]
