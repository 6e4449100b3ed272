"""A basin fitted from examples."""
