"""One module for each benchmark. Each has `run(lab)`, and names its peers in `PEERS`."""
