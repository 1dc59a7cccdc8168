"""Leaving room on a GPU for other processes."""

import os


def share_gpus() -> None:
    """Call it before the backend starts, or that takes all of the memory. Workers inherit it."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
