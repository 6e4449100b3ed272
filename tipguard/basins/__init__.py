"""What "bad" means: each basin, how it is fitted, and how it is stored."""
