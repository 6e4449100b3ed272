"""Reading users' files. Nothing here loads a model, so that a file's faults show at once."""
