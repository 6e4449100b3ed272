"""The reproductions' figures. Each function takes a command's result and returns a matplotlib figure."""
