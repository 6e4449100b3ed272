"""The toxic basin."""
