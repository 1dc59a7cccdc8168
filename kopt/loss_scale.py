"""Dynamic loss scaling for `mixed_float16`."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from .backend import Tensor, backend


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer that does the updating, whether or not a loss-scaling wrapper holds it."""
    return getattr(optimizer, "inner_optimizer", optimizer)


@keras.saving.register_keras_serializable("kopt")
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Keras's wrapper, with two things that an inner optimizer can't mend.

    An overflow on any replica or worker lowers the scale on all of them, and the inner
    optimizer's hyperparameters can be read and set through the wrapper.

    Args:
        inner_optimizer: The optimizer that does the updating.
        *args: As for Keras's wrapper: `initial_scale`, the first factor on the loss, and
            `dynamic_growth_steps`, the steps without an overflow after which it doubles.
        **kwargs: The same by name, and `name`.
    """

    def __init__(self, inner_optimizer: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(inner_optimizer, *args, **kwargs)
        # Keras's constructor leaves `weight_decay` and the like here, which would hide them.
        for name in self._inner_fields() - {"use_ema", "gradient_accumulation_steps"}:
            self.__dict__.pop(name, None)

    def check_finite(self, grads: Sequence[Tensor]) -> Tensor:
        overflows = 1 - ops.cast(backend.all_finite(grads), "float32")
        return ops.equal(backend.sum_over_replicas(overflows), 0)

    def _inner_fields(self) -> set[str]:
        settings = getattr(vars(self).get("inner_optimizer"), "_settings", None)
        return set(settings.fields if settings else ())

    def __getattr__(self, name: str) -> Any:
        if name not in self._inner_fields():
            raise AttributeError(f"{type(self).__name__} has no attribute `{name}`.")
        return getattr(self.inner_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._inner_fields():
            setattr(self.inner_optimizer, name, value)
        else:
            super().__setattr__(name, value)
