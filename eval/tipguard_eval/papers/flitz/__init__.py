"""George et al., arXiv:2505.02879: the Flitz study and its spin glass."""
