"""Learning-rate schedules that last as long as the `fit` that they run in."""

import math
from typing import Any, TypeGuard

import keras
from keras import ops

from . import docstrings
from .backend import Tensor
from .rules.fields import FRACTION, number, size

__all__ = ["Exponential", "Linear", "Steps", "WarmupCosine", "WarmupStableDecay"]


class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """A linear warm-up to the peak, then a fall whose shape a subclass gives.

    Args:
        peak: The highest rate.
        steps: How many updates it lasts. By default, it lasts as long as each `fit`.
        warmup: The share of the updates over which the rate rises.
        end: The rate that it falls to.
    """

    def __init_subclass__(cls) -> None:
        cls.__doc__ = docstrings.with_all_arguments(cls)

    def __init__(
        self, peak: float, *, steps: int | None = None, warmup: float = 0.05, end: float = 0.0
    ) -> None:
        self.peak = number(0.0).check("peak", peak)
        self.steps = size(None).check("steps", steps)
        self.warmup = number(0.0, FRACTION).check("warmup", warmup)
        self.end = number(0.0, f"[0, {self.peak}]").check("end", end)

    def _height(self, progress: Tensor) -> Tensor:
        """From 1 at the end of the warm-up, where progress is 0, to 0 where it is 1."""
        raise NotImplementedError

    def at(self, step: Tensor, steps: Tensor) -> Tensor:
        """The rate of the update number `step`, from 0, in a run of `steps` updates."""
        step, steps = ops.cast(step, "float32"), ops.maximum(ops.cast(steps, "float32"), 1.0)
        rising = ops.minimum(ops.round(self.warmup * steps), steps - 1)
        progress = ops.clip((step - rising) / (steps - rising), 0.0, 1.0)
        falling = self.end + (self.peak - self.end) * self._height(progress)
        return ops.where(step < rising, self.peak * (step + 1) / (rising + 1), falling)

    def needs_steps(self) -> str:
        return (
            f"{type(self).__name__} can't tell how long training will be. It fits itself only to a "
            "`fit` of known length, under a kopt optimizer. Give it the number of updates, as in "
            "`steps=1000`."
        )

    def __call__(self, step: Tensor) -> Tensor:
        if self.steps is None:
            raise ValueError(self.needs_steps())
        return self.at(step, self.steps)

    def get_config(self) -> dict[str, Any]:
        return {"peak": self.peak, "steps": self.steps, "warmup": self.warmup, "end": self.end}


def fits_itself(rate: object) -> TypeGuard[Schedule]:
    return isinstance(rate, Schedule) and rate.steps is None


@keras.saving.register_keras_serializable("kopt")
class WarmupCosine(Schedule):
    """A warm-up, then half a cosine wave down to the end (Loshchilov and Hutter, 2017)."""

    def _height(self, progress: Tensor) -> Tensor:
        # (1 + cos πp) / 2, in a form that keeps its precision near the end.
        return ops.square(ops.sin(math.pi / 2 * (1 - progress)))


@keras.saving.register_keras_serializable("kopt")
class Linear(Schedule):
    """A warm-up, then a straight line down to the end (Defazio et al., 2023)."""

    def _height(self, progress: Tensor) -> Tensor:
        return 1 - progress


@keras.saving.register_keras_serializable("kopt")
class WarmupStableDecay(Schedule):
    """A warm-up, a long stay at the peak, and a straight line down to the end (Hu et al., 2024).

    Args:
        decay: The share of the updates over which the rate falls.
    """

    def __init__(
        self,
        peak: float,
        *,
        steps: int | None = None,
        warmup: float = 0.05,
        decay: float = 0.2,
        end: float = 0.0,
    ) -> None:
        super().__init__(peak, steps=steps, warmup=warmup, end=end)
        self.decay = number(0.0, f"(0, {1 - self.warmup:.12g}]").check("decay", decay)

    def _height(self, progress: Tensor) -> Tensor:
        return ops.minimum((1 - progress) * ((1 - self.warmup) / self.decay), 1.0)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"decay": self.decay}


@keras.saving.register_keras_serializable("kopt")
class Exponential(Schedule):
    """A warm-up, then a steady fall until a hundredth of the height above the end is left."""

    def _height(self, progress: Tensor) -> Tensor:
        return ops.power(0.01, progress)


@keras.saving.register_keras_serializable("kopt")
class Steps(Schedule):
    """A warm-up, then a tenfold fall of the height above the end after each third."""

    def _height(self, progress: Tensor) -> Tensor:
        # The small term keeps rounding from putting off a fall by one update.
        return ops.power(0.1, ops.minimum(ops.floor(3 * progress + 1e-6), 2.0))
