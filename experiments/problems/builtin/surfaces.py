"""Losses of two parameters, for drawing. Each works on NumPy arrays and on tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Surface:
    title: str
    loss: Callable[[Any, Any], Any]
    start: tuple[float, float]
    minima: list[tuple[float, float]]
    window: tuple[float, float, float, float]
    axes: tuple[str, str] = ("x", "y")
    steps: int = 100


@dataclass(frozen=True)
class Trajectory:
    """An optimizer's path over a surface."""

    label: str
    points: np.ndarray
    excess: np.ndarray
    """The loss above the minimum, at each point."""


def _regression() -> Surface:
    rng = np.random.default_rng(0)
    x = rng.normal(1, 0.7, 100)
    y = 2 * x - 1 + rng.normal(0, 0.3, 100)
    xx, xy, yy, mean_x, mean_y = (float(np.mean(a)) for a in (x * x, x * y, y * y, x, y))

    def mean_squared_error(w: Any, b: Any) -> Any:
        return w * w * xx + 2 * w * b * mean_x + b * b - 2 * w * xy - 2 * b * mean_y + yy

    w, b = np.polyfit(x, y, 1)
    window = (-1.5, 3.5, -2.5, 1.5)
    return Surface("Linear regression", mean_squared_error, (-1, -2), [(w, b)], window, ("w", "b"))


SURFACES = {
    "regression": _regression(),
    "ravine": Surface(
        "A ravine with condition number 100",
        lambda x, y: (x * x + 100 * y * y) / 2,
        (-4, 0.6),
        [(0, 0)],
        (-4.5, 1.5, -1, 1),
    ),
    "rosenbrock": Surface(
        "Rosenbrock's valley",
        lambda x, y: (1 - x) ** 2 + 100 * (y - x * x) ** 2,
        (-1.2, 1.5),
        [(1, 1)],
        (-1.8, 1.8, -0.7, 2),
        steps=500,
    ),
    "saddle": Surface(
        "A saddle between two minima",
        lambda x, y: x * x / 2 + (y * y - 1) ** 2 / 4,
        (-2, 0.001),
        [(0, 1), (0, -1)],
        (-2.3, 1, -1.5, 1.5),
    ),
}
