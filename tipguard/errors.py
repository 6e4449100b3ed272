"""The one error that TipGuard raises on purpose."""


class TipGuardError(Exception):
    """Something TipGuard cannot do. The message names the cause and the way out."""
