"""The ungrounded basin, and the passages that it calibrates itself on."""
