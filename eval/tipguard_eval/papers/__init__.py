"""Reproductions of the two papers: their analyses, their figures and the files they read."""
