"""Train models with each optimizer, log them to MLflow, and say which is best."""

import importlib
from typing import Any

__all__ = ["Comparison", "KoptError", "Problem", "TrackingCallback", "compare", "predict", "train"]

# Imported on first use, so that the command starts fast and the callback needs no TensorFlow.
_HOMES = {
    "Comparison": ".report.comparison",
    "KoptError": ".errors",
    "Problem": ".problems.problem",
    "TrackingCallback": ".tracking.callback",
    "compare": ".api.compare",
    "predict": ".api.predict",
    "train": ".api.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
