"""The figures and their intervals. Nothing here runs a model."""
