"""What the guard knows of a model in any engine: its tokens, its states and how it is sampled."""
