"""The guard and its peers, each as a named way of calling `generate`."""
