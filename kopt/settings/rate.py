"""An optimizer's learning rate: a number, a function or a schedule."""

import json
from collections.abc import Callable
from typing import TypeAlias

import keras
import numpy as np
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from .. import schedules
from ..backend import Tensor, Variable, dtype_of, storage
from ..backend import keras_internals as internals
from ..rules.fields import Field, number
from .values import Settings

Schedule: TypeAlias = Callable[..., Tensor]
"""A `LearningRateSchedule`, or a function without arguments."""
LearningRate: TypeAlias = float | Schedule
RATE: Field = number(0.0)


class Rate:
    """Reads and sets the rate, and fits a schedule to a `fit`.

    Attributes:
        optimizers: Those that have this rate: one, and then any that wrap it.
        source: The variable that holds the number, or else the `Schedule`.
        was_given: Whether the constructor was passed a rate.
        is_in_fit: Whether `fit` is running, or another loop that has called `fit_to`.
        span: For a schedule without `steps`: the first update of its `fit`, and their number.
        pace: The calls of `apply` for each batch of `fit`, as last seen.
    """

    def __init__(
        self, optimizer: keras.Optimizer, settings: Settings, rate: LearningRate, was_given: bool
    ) -> None:
        self.optimizers, self._settings, self.was_given = [optimizer], settings, was_given
        self.source, self.is_in_fit = internals.rate_source(optimizer), False
        self.span: Variable | None = None
        self.pace = 1.0
        self._typed = 0.0 if callable(rate) else rate
        # On JAX, Keras has passed a float64 rate through float32.
        if callable(rate) or self.source.dtype == "float64":
            self.set(rate)

    @property
    def is_scheduled(self) -> bool:
        return not isinstance(self.source, keras.Variable)

    def share_with(self, wrapper: keras.Optimizer) -> None:
        self.span = None
        self.optimizers.append(wrapper)
        self._set_source(self.source)

    def _set_source(self, source: Variable | Schedule) -> None:
        self.source = source
        for optimizer in self.optimizers:
            internals.replace_rate_source(optimizer, source)
        if schedules.fits_itself(source) and self.span is None:
            owner = self.optimizers[-1]
            zeros = ops.zeros(2, dtype_of(internals.call_counter(owner)))
            with keras.name_scope(owner.name, caller=owner):
                self.span = internals.new_variable("schedule_span", zeros)
            internals.track(owner, self.span)

    def at(self, update: Tensor) -> Tensor:
        """The rate of the update with this number, from 0."""
        source = self.source
        if schedules.fits_itself(source):
            start, length = ops.unstack(storage.read(self.span))
            return source.at(ops.subtract(update, start), length)
        if isinstance(source, LearningRateSchedule):
            return source(update)
        return source() if self.is_scheduled else source

    def set(self, rate: LearningRate) -> None:
        if callable(rate):
            if "step" in self._settings.stages:
                raise ValueError(
                    "`learning_rate` can't become a schedule after the first step, which has been "
                    "compiled without it. Give it to a new optimizer's constructor."
                )
            self._set_source(rate)
        elif self.is_scheduled:
            raise TypeError(
                "This optimizer follows a schedule, so its `learning_rate` can't be set. "
                "Construct it with a number instead."
            )
        elif rate is self.source or (_is_traced(rate) and not storage.is_variable(rate)):
            self.source.assign(rate)
        else:
            self._typed = RATE.check("learning_rate", rate)
            self._settings.before_change()
            self.source.assign(storage.as_tensor(self._typed, self.source.dtype))

    def as_typed(self) -> float:
        """0.01 rather than 0.009999999776, unless the variable has been assigned directly."""
        stored = ops.convert_to_numpy(self.source)
        is_unchanged = stored == np.asarray(self._typed, stored.dtype)
        return self._typed if is_unchanged else float(str(stored))

    def describe(self) -> str:
        """Equal for equal numbers and for equal schedules."""
        if not self.is_scheduled:
            return repr(self.as_typed())
        try:
            return json.dumps(self.source.get_config(), sort_keys=True, default=str)
        except (AttributeError, NotImplementedError):
            return type(self.source).__name__

    def widen(self, dtype: str) -> None:
        """Keep the rate as precise as the weights, whatever Keras's `floatx`."""
        if not self.is_scheduled and dtype_of(self.source) not in (dtype, "float64"):
            value = storage.as_tensor(self.as_typed(), dtype)
            self._set_source(internals.new_variable("learning_rate", value))

    def calls(self) -> int:
        """How many steps `apply` has taken."""
        return int(ops.convert_to_numpy(internals.call_counter(self.optimizers[-1])))

    def fit_to(self, batches_done: int, batches: int) -> None:
        """Tell a schedule without `steps` how long the training is, and how much of it is done."""
        if not schedules.fits_itself(self.source) or self.span is None:
            return
        if not batches:
            raise ValueError(f"{self.source.needs_steps()} Or give `fit` its `steps_per_epoch`.")
        calls = self.calls()
        # A new optimizer resumes nothing, whichever epoch it starts at.
        first = max(calls - round(self.pace * batches_done), 0)
        last = calls + round(self.pace * (batches - batches_done))
        start, end = (x // self._settings.batches_per_update for x in (first, last))
        self.span.assign(np.array([start, end - start]))

    def require_length(self) -> None:
        """Outside `fit`, a schedule must have been given its `steps`."""
        if not self.is_in_fit and schedules.fits_itself(source := self.source):
            raise ValueError(source.needs_steps())

    def has_ended(self, updates: int) -> bool:
        """Whether a schedule of fixed length has nothing left to do after so many updates."""
        source = self.source
        if not isinstance(source, LearningRateSchedule) or schedules.fits_itself(source):
            return False
        length = getattr(source, "steps", None) or getattr(source, "decay_steps", np.inf)
        now = float(source(updates))
        if updates == 0 or (now != 0 and updates < length):
            return False
        return now == float(source(updates + 1)) == float(source(2 * updates + 1))


def _is_traced(value: Tensor) -> bool:
    if not ops.is_tensor(value):
        return False
    try:
        float(value)
    except TypeError:
        return True
    return False
