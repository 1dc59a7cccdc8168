"""Where runs are kept: the `Storage` interface, and MLflow behind it."""
