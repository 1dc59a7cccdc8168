"""The learning-rate schedules on offer, as Keras's own classes."""

from typing import Any

import keras

NAMES = ("constant", "exponential", "step", "cosine", "warmup-cosine")


def _class_and_arguments(name: str, peak: float, updates: int) -> tuple[str, dict[str, Any]]:
    """The class in `keras.optimizers.schedules`, and its arguments. All scale with the peak."""
    start = {"initial_learning_rate": peak, "decay_steps": updates}
    if name == "exponential":
        return "ExponentialDecay", start | {"decay_rate": 0.01}
    if name == "step":
        thirds = {"decay_steps": -(-updates // 3), "decay_rate": 0.1, "staircase": True}
        return "ExponentialDecay", start | thirds
    if name == "cosine":
        return "CosineDecay", start
    warmup = max(1, updates // 20)
    return "CosineDecay", {
        "initial_learning_rate": float(f"{peak / (warmup + 1):.12g}"),
        "decay_steps": max(1, updates - warmup),
        "warmup_target": peak,
        "warmup_steps": warmup,
    }


def build(name: str, peak: Any, updates: int) -> Any:
    if name == "constant":
        return peak
    kind, arguments = _class_and_arguments(name, peak, updates)
    return getattr(keras.optimizers.schedules, kind)(**arguments)
