"""Fitting a basin and its forecast: states in, a basin out."""
