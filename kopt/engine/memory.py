"""The variables that a rule needs, and their contents under names that hide the stacking."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from keras import ops

from ..backend import Tensor, Variable, backend, dtype_of, working_dtype
from ..backend.keras_internals import new_variable, settings_variable
from ..model.selection import path_of
from . import averages
from .buckets import MASTER, Bucket, Traits, form_buckets, is_narrow
from .kernels import Kernels, Tensors

SUM = "gradient_sum"
Arrays = dict[str, np.ndarray]


class Memory:
    """The state of a rule over some weights.

    Attributes:
        numbers: The hyperparameters, as one vector that a compiled step reads.
        shared: The state of all weights together.
        extras: For each weight, the state that it needs whatever the rule.
        missed: For each weight, the updates in which it had no gradient.
        variables: All of these, and the buckets' state.
    """

    def __init__(
        self, kernels: Kernels, weights: list[Variable], traits: list[Traits], calls: Variable
    ) -> None:
        self.weights, self.traits, self.calls, self._kernels = weights, traits, calls, kernels
        self.dtype = max(map(working_dtype, weights), default="float32")
        self.numbers = settings_variable("hyperparameters", self._number_vector)
        self.variables: list[Variable] = [self.numbers]
        self.missed = new_variable("missed_updates", ops.zeros(len(weights), dtype_of(calls)))
        self.shared: dict[str, Variable] = {}
        common = self._first_common()
        trained = {
            position: traits[position]
            for position, w in enumerate(weights)
            if math.prod(w.shape) and not getattr(w, "overwrite_with_gradient", False)
        }
        is_stackable = kernels.rule.elementwise and not kernels.rule.lazy
        can_stack = functools.cache(lambda: is_stackable and kernels.takes_stacks(common))
        self.buckets = form_buckets(weights, trained, can_stack)
        self.bucket_of = {p: bucket for bucket in self.buckets for p in bucket.positions}
        for bucket in self.buckets:
            bucket.state = self._create(self._first_state(bucket, common), bucket.weights[0])
        with backend.on(backend.device_of(weights[0]) if weights else None):
            self.shared = self._create(common["shared"])
        self.extras = [self._create(self._first_extras(w), w) for w in weights]
        self.variables.append(self.missed)

    def _create(self, values: dict[str, Tensor], weight: Variable = None) -> dict[str, Variable]:
        prefix = "" if weight is None else f"{path_of(weight)}_".replace("/", "_").replace(":", "_")
        with backend.on(backend.device_of(weight)):
            created = {name: new_variable(prefix + name, x, weight) for name, x in values.items()}
        self.variables += created.values()
        return created

    def _number_vector(self) -> Tensor:
        return backend.as_tensor(list(self._kernels.settings.numbers().values()), self.dtype)

    def refresh_numbers(self) -> None:
        self.numbers.assign(self._number_vector())

    def common(self, rate: Tensor) -> Tensors:
        """What a kernel needs besides its buckets."""
        calls = backend.read(self.calls)
        batches = self._kernels.settings.values["gradient_accumulation_steps"]
        return {
            "numbers": backend.read(self.numbers),
            "updates": calls // batches if batches else calls,
            "missed": backend.read(self.missed),
            "due": ops.equal((calls + 1) % batches, 0) if batches else ops.convert_to_tensor(True),
            "rate": backend.as_tensor(rate, self.dtype),
            "shared": {name: backend.read(v) for name, v in self.shared.items()},
        }

    def _first_common(self) -> Tensors:
        common = self.common(rate=0.0)
        h = self._kernels.hyperparameters(common, self.dtype)
        return common | {"shared": self._kernels.rule.init_shared(h)}

    def _first_state(self, bucket: Bucket, common: Tensors) -> dict[str, Tensor]:
        first, rule = bucket.weights[0], self._kernels.rule
        w = ops.cast(bucket.join([*map(backend.read, bucket.weights)]), working_dtype(first))
        h = self._kernels.hyperparameters(common, working_dtype(first), bucket.traits)
        state, shifted = dict(rule.init(w, h)), rule.init(w + 1, h)
        copies = [name for name, x in state.items() if ops.any(ops.not_equal(x, shifted[name]))]
        bucket.traits = dataclasses.replace(bucket.traits, from_weights=tuple(copies))
        if is_narrow(first):
            state[MASTER] = w
        bucket.scalars = {name for name, x in state.items() if len(x.shape) == 0}
        return state | {
            k: bucket.per_member([state[k]] * len(bucket.weights)) for k in bucket.scalars
        }

    def _first_extras(self, weight: Variable) -> dict[str, Tensor]:
        settings, values = self._kernels.settings.values, {}
        if settings["gradient_accumulation_steps"]:
            values[SUM] = ops.zeros(tuple(weight.shape), working_dtype(weight))
        if settings["use_ema"] and not getattr(weight, "overwrite_with_gradient", False):
            values |= averages.first_values(weight)
        return values

    @backend.unrecorded
    def reset(self) -> None:
        def assign(variables: dict[str, Variable], values: dict[str, Tensor]) -> None:
            for name, variable in variables.items():
                variable.assign(values[name])

        self.refresh_numbers()
        self.missed.assign(np.zeros(len(self.weights), "int32"))
        common = self._first_common()
        assign(self.shared, common["shared"])
        for bucket in self.buckets:
            assign(bucket.state, self._first_state(bucket, common))
        for weight, extras in zip(self.weights, self.extras, strict=True):
            assign(extras, self._first_extras(weight))

    def export(self) -> Arrays:
        arrays = {f"shared.{name}": to_array(v) for name, v in self.shared.items()}
        arrays["missed"] = to_array(self.missed)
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
        pairs.append((self.missed, arrays["missed"][list(sources)]))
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
