"""The guard inside `generate`."""
