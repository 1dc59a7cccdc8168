"""Whether a trial under `fit` may have changed a model in more than its variables."""

from typing import Any

import keras
from keras import ops

from kopt import backend
from kopt.backend.keras_internals import all_layers

from ...problems.splits import hash_arrays
from ...records import Identity
from .. import configs
from ..shared_model import SharedModel


def _value(x: Any) -> Any:
    if ops.is_tensor(x):
        return hash_arrays([ops.convert_to_numpy(x)])
    return x if isinstance(x, int | float | str) else None


def _attributes(part: Any) -> dict[str, Any]:
    """A layer's public attributes, or all of a metric's. The others are Keras's own notes."""
    is_metric = isinstance(part, keras.Metric)
    names = [
        x for x in vars(part).keys() - configs.SET_BY_FIT if is_metric or not x.startswith("_")
    ]
    return {name: _value(vars(part)[name]) for name in names}


class Changes:
    """A library's parts show any change in their configs. The user's own may hide one."""

    def __init__(self, shared: SharedModel, as_built: Identity) -> None:
        self._model, self._as_built = shared.model, as_built
        self._has_own_callback = bool(configs.users_code(shared.new_callbacks()))
        is_eager = backend.name == "torch" or shared.model.run_eagerly
        runs_python = is_eager or self._has_own_callback
        self._may_hide = bool(shared.others or (as_built.unproven and runs_python))
        self._attributes = self._present_attributes()

    def _present_attributes(self) -> list[dict[str, Any]]:
        metrics = [y for x in self._model.metrics for y in getattr(x, "metrics", [x])]
        return [_attributes(x) for x in (*all_layers(self._model), *metrics)]

    def are_possible(self) -> bool:
        if self._may_hide or self._present_attributes() != self._attributes:
            return True
        return self._has_own_callback and configs.of_model(self._model) != self._as_built
