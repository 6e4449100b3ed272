"""The requests that are taken, and the shapes of their replies."""
