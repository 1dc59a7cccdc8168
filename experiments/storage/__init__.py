"""Keeping runs in MLflow."""
