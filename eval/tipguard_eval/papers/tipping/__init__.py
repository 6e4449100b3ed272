"""Johnson and Huo, arXiv:2508.01097: tipping points in a head, in layers and in a real model."""
