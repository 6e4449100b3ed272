"""Running a model, and getting its states."""
