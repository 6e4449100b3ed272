"""Running a model under a method, with every result cached so that a run can resume."""
