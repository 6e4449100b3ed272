"""The guard inside Hugging Face transformers."""
