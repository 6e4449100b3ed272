"""Basins fitted from examples."""
