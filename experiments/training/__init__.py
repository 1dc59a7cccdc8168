"""One epoch loop, over a `Runner` for the backend."""
