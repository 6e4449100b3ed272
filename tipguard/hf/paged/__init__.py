"""Guarding the continuous batching of transformers."""
