"""Train small models with each optimizer, log them to MLflow, and say which is best."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .errors import KoptError
    from .one_run import train
    from .prediction import predict
    from .problems.problem import Problem
    from .report.comparison import Comparison
    from .storage.callback import TrackingCallback
    from .study import compare

__all__ = ["Comparison", "KoptError", "Problem", "TrackingCallback", "compare", "predict", "train"]

# Imported on first use, so that the command starts fast and the callback needs no TensorFlow.
_HOMES = {
    "Comparison": ".report.comparison",
    "KoptError": ".errors",
    "Problem": ".problems.problem",
    "TrackingCallback": ".storage.callback",
    "compare": ".study",
    "predict": ".prediction",
    "train": ".one_run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
