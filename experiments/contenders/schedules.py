"""The learning-rate schedules on offer. All scale with their peak."""

import functools
from collections.abc import Callable
from typing import Any

from kopt import schedules

DEFAULT = "warmup-cosine"
_SHAPES: dict[str, Callable[..., schedules.Schedule]] = {
    DEFAULT: schedules.WarmupCosine,
    "warmup-linear": schedules.Linear,
    "warmup-stable-decay": schedules.WarmupStableDecay,
    "cosine": functools.partial(schedules.WarmupCosine, warmup=0.0),
    "exponential": functools.partial(schedules.Exponential, warmup=0.0),
    "step": functools.partial(schedules.Steps, warmup=0.0),
}


def build(name: str, peak: Any, updates: int | None = None, **options: float) -> Any:
    """Without a number of updates, the schedule fits itself to each `fit`."""
    return peak if name == "constant" else _SHAPES[name](peak, steps=updates, **options)
