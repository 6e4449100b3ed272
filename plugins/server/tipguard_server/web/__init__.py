"""HTTP: the routes, who may call them, and the shapes of their answers."""
