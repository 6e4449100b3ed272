"""Plain values that describe a guarded reply, and ways to show them."""
