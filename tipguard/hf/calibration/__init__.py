"""Running a model to calibrate and fit basins for it."""
