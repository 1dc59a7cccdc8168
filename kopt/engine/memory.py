"""The variables that a rule needs, and their contents under names that hide the stacking."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
from keras import ops

from ..backend import Tensor, Variable, backend, dtype_of, working_dtype
from ..backend.keras_internals import new_variable
from ..selection import path_of
from . import averages
from .buckets import MASTER, Bucket, Traits, form_buckets, is_narrow
from .kernels import Kernels, Tensors

SUM = "gradient_sum"
Arrays = dict[str, np.ndarray]


class Memory:
    """
    Attributes:
        numbers: The hyperparameters, as one vector that a compiled step reads.
        shared: The state of all weights together.
        extras: For each weight, the state that it needs whatever the rule.
        variables: All of these, and the buckets' state.
    """

    def __init__(
        self, kernels: Kernels, weights: list[Variable], traits: list[Traits], calls: Variable
    ) -> None:
        self.weights, self.calls, self._settings = weights, calls, kernels.settings
        self.dtype = max(map(working_dtype, weights), default="float32")
        self.variables: list[Variable] = []
        self.numbers = self._new("hyperparameters", self._number_vector())
        trained = {
            position: traits[position]
            for position, w in enumerate(weights)
            if math.prod(w.shape) and not getattr(w, "overwrite_with_gradient", False)
        }
        rule, self.shared = kernels.rule, dict[str, Variable]()
        self.buckets = form_buckets(weights, trained, rule.elementwise and not rule.lazy)
        self.bucket_of = {p: bucket for bucket in self.buckets for p in bucket.positions}
        common = self.common(rate=0.0)
        for bucket in self.buckets:
            self._create_state(bucket, kernels, common)
        shared = rule.init_shared(kernels.hyperparameters(common, self.dtype))
        self.shared = {name: self._new(name, x) for name, x in shared.items()}
        self.extras = [self._create_extras(weight) for weight in weights]

    def _new(self, name: str, value: Tensor, weight: Variable = None) -> Variable:
        if weight is not None:
            name = f"{path_of(weight)}_{name}".replace("/", "_").replace(":", "_")
        self.variables.append(new_variable(name, value, weight))
        return self.variables[-1]

    def _number_vector(self) -> Tensor:
        return backend.as_tensor(list(self._settings.numbers().values()), self.dtype)

    def refresh_numbers(self) -> None:
        self.numbers.assign(self._number_vector())

    def common(self, rate: Tensor) -> Tensors:
        """What a kernel needs besides its buckets."""
        calls = backend.read(self.calls)
        batches = self._settings.values["gradient_accumulation_steps"]
        return {
            "numbers": backend.read(self.numbers),
            "updates": calls // batches if batches else calls,
            "due": ops.equal((calls + 1) % batches, 0) if batches else ops.convert_to_tensor(True),
            "rate": backend.as_tensor(rate, self.dtype),
            "shared": {name: backend.read(v) for name, v in self.shared.items()},
        }

    def _create_state(self, bucket: Bucket, kernels: Kernels, common: Tensors) -> None:
        first = bucket.weights[0]
        w = ops.cast(bucket.join([*map(backend.read, bucket.weights)]), working_dtype(first))
        h = kernels.hyperparameters(common, working_dtype(first), bucket.traits)
        state, shifted = dict(kernels.rule.init(w, h)), kernels.rule.init(w + 1, h)
        copies = [name for name, x in state.items() if ops.any(ops.not_equal(x, shifted[name]))]
        bucket.traits = dataclasses.replace(bucket.traits, from_weights=tuple(copies))
        if is_narrow(first):
            state[MASTER] = w
        for name, x in state.items():
            if len(x.shape) == 0:
                bucket.scalars.add(name)
                x = bucket.per_member([x] * len(bucket.weights))
            bucket.state[name] = self._new(name, x, first)

    def _create_extras(self, weight: Variable) -> dict[str, Variable]:
        settings, values = self._settings.values, {}
        if settings["gradient_accumulation_steps"]:
            values[SUM] = ops.zeros(tuple(weight.shape), working_dtype(weight))
        if settings["use_ema"] and not getattr(weight, "overwrite_with_gradient", False):
            values |= averages.first_values(weight)
        return {name: self._new(name, x, weight) for name, x in values.items()}

    def export(self) -> Arrays:
        arrays = {f"shared.{name}": to_array(v) for name, v in self.shared.items()}
        for bucket in self.buckets:
            for name, variable in bucket.state.items():
                members = to_array(variable) if bucket.stacked else [to_array(variable)]
                for position, x in zip(bucket.positions, members, strict=True):
                    arrays[f"{position}.{name}"] = x.reshape(()) if name in bucket.scalars else x
        for position, extras in enumerate(self.extras):
            arrays |= {f"{position}.{name}": to_array(v) for name, v in extras.items()}
        return arrays

    def restore(self, arrays: Mapping[str, np.ndarray], sources: Sequence[int]) -> None:
        """Load all of the state, or raise and load none. Weight i is `sources[i]` in the arrays."""
        pairs = [(v, arrays[f"shared.{name}"]) for name, v in self.shared.items()]
        for bucket in self.buckets:
            for name, variable in bucket.state.items():
                keys = [f"{sources[p]}.{name}" for p in bucket.positions]
                if name != MASTER or keys[0] in arrays:
                    members = np.stack([arrays[key] for key in keys])
                    pairs.append((variable, members.reshape(tuple(variable.shape))))
        for source, extras in zip(sources, self.extras, strict=True):
            pairs += [(v, arrays[f"{source}.{name}"]) for name, v in extras.items()]
        for variable, value in pairs:
            variable.assign(value)


def to_array(variable: Variable) -> np.ndarray:
    # HDF5 has no bfloat16, and float32 holds it exactly.
    narrow = dtype_of(variable) == "bfloat16"
    return np.asarray(ops.convert_to_numpy(ops.cast(variable, "float32") if narrow else variable))
