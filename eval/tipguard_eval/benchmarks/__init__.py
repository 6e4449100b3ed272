"""A benchmark is a module that has `run(lab)`, and names its peers in `PEERS`."""
