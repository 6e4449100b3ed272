"""Basins on disk, and finding those that belong to a model."""
