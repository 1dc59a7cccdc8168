"""Metrics that the lab compiles into models. They are here so that `import kopt` can load those."""

from typing import Any

import keras
from keras import ops


@keras.saving.register_keras_serializable("kopt")
class BalancedAccuracy(keras.metrics.Metric):
    """The mean, over the classes that occur, of the share of each that is recognized."""

    def __init__(self, classes: int, name: str = "balanced_accuracy", dtype: Any = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self.classes, self._direction = classes, "up"
        self.seen = self.add_variable((classes,), "zeros", name="seen")
        self.recognized = self.add_variable((classes,), "zeros", name="recognized")

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        truth = ops.one_hot(ops.cast(ops.reshape(y_true, (-1,)), "int32"), self.classes)
        if sample_weight is not None:
            truth *= ops.cast(ops.reshape(sample_weight, (-1, 1)), truth.dtype)
        guess = ops.one_hot(ops.argmax(y_pred, axis=-1), self.classes)
        self.seen.assign_add(ops.sum(truth, axis=0))
        self.recognized.assign_add(ops.sum(truth * guess, axis=0))

    def result(self) -> Any:
        present = ops.sum(ops.cast(ops.greater(self.seen, 0), self.dtype))
        return ops.divide_no_nan(ops.sum(ops.divide_no_nan(self.recognized, self.seen)), present)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"classes": self.classes}


@keras.saving.register_keras_serializable("kopt")
class ErrorOfLogs(keras.metrics.Mean):
    """The "mae" or the "rmse" of a target whose logarithm the model predicts."""

    def __init__(self, name: str, dtype: Any = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self._power, self._direction = {"mae": 1, "rmse": 2}[name], "down"

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        errors = ops.abs(ops.exp(ops.minimum(y_pred, 30.0)) - ops.exp(ops.cast(y_true, self.dtype)))
        super().update_state(errors**self._power, sample_weight)

    def result(self) -> Any:
        return super().result() ** (1 / self._power)
