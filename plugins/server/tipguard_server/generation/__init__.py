"""From an accepted request to guarded text."""
