"""A benchmark's result, and its forms on the terminal, in Markdown and as a plot."""
