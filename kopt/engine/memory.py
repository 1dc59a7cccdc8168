"""The variables that a rule needs, and their contents under names that hide the packing."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from keras import ops

from ..backend import Tensor, Variable, backend, dtype_of, working_dtype
from ..backend.keras_internals import new_variable, settings_variable
from ..model.selection import path_of
from . import averages, rounding
from .buckets import MASTER, SMALL, Bucket, Traits, form_buckets, is_narrow, without_padding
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
        skipped: With `skip_nonfinite`, the steps that were skipped.
        variables: All of these, and the buckets' state.
    """

    def __init__(
        self,
        kernels: Kernels,
        weights: list[Variable],
        traits: list[Traits],
        depths: list[int],
        calls: Variable,
    ) -> None:
        self.depths, self._state_dtype = depths, kernels.settings.values["state_dtype"]
        self._depths = {"depth": ops.convert_to_tensor(depths, "int32")} if depths else {}
        self._always = ops.convert_to_tensor(True)
        self.weights, self.traits, self.calls, self._kernels = weights, traits, calls, kernels
        self.shapes = [tuple(w.shape) for w in weights]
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
        rule = kernels.rule
        is_packable = rule.elementwise and not (rule.lazy or rule.linear)
        can_pack = functools.cache(lambda: is_packable and kernels.takes_packs(common))
        largest = SMALL if self._state_dtype == "float32" else rounding.FROM_SIZE - 1
        self.buckets = form_buckets(weights, trained, largest, can_pack)
        self.bucket_of = {p: bucket for bucket in self.buckets for p in bucket.positions}
        for bucket in self.buckets:
            bucket.state = self._create(self._first_state(bucket, common), bucket.weights[0])
        with backend.on(backend.device_of(weights[0]) if weights else None):
            self.shared = self._create(common["shared"])
        self.extras = [self._create(self._first_extras(w), w) for w in weights]
        self.variables.append(self.missed)
        self.skipped: Variable = None
        if kernels.settings.values["skip_nonfinite"]:
            (self.skipped,) = self._create({"skipped": ops.zeros((), dtype_of(calls))}).values()

    def _create(self, values: dict[str, Tensor], weight: Variable = None) -> dict[str, Variable]:
        prefix = "" if weight is None else f"{path_of(weight)}_".replace("/", "_").replace(":", "_")
        with backend.on(backend.device_of(weight)):
            created = {name: new_variable(prefix + name, x, weight) for name, x in values.items()}
        self.variables += created.values()
        return created

    def _number_vector(self) -> Tensor:
        return backend.as_tensor(self._kernels.settings.vector(), self.dtype)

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
            "due": ops.equal((calls + 1) % batches, 0) if batches else self._always,
            "rate": backend.as_tensor(rate, self.dtype),
            "shared": {name: backend.read(v) for name, v in self.shared.items()},
            **self._depths,
        }

    def _first_common(self) -> Tensors:
        common = self.common(rate=0.0)
        h = self._kernels.hyperparameters(common, self.dtype)
        return common | {"shared": dict(self._kernels.rule.init_shared(h))}

    def _first_state(self, bucket: Bucket, common: Tensors) -> dict[str, Tensor]:
        first, rule = bucket.weights[0], self._kernels.rule
        w = ops.cast(bucket.join([*map(backend.first_value, bucket.weights)]), working_dtype(first))
        h = self._kernels.hyperparameters(common, working_dtype(first), bucket.traits)
        # A few numbers show what an elementwise rule keeps. That spares full-size copies, and JAX
        # needn't compile each of these operations for each shape.
        is_uniform = rule.elementwise and bucket.traits.plan is None and len(w.shape) > 0
        few = np.resize([-0.5, 0.0], (2,) * len(w.shape))
        sample = ops.convert_to_tensor(few, dtype_of(w)) if is_uniform else w
        state, shifted = dict(rule.init(sample, h)), rule.init(sample + 1, h)
        copies = [name for name, x in state.items() if ops.any(ops.not_equal(x, shifted[name]))]
        rounded = [
            k for k in state if k not in copies and self._can_round(bucket, k, state[k], sample)
        ]
        bucket.traits = dataclasses.replace(
            bucket.traits, from_weights=tuple(copies), rounded=tuple(rounded)
        )
        bucket.scalars = {name for name, x in state.items() if len(x.shape) == 0}
        if is_uniform and state.keys() - bucket.scalars - {*rounded}:
            state = dict(rule.init(w, h))
        state = without_padding(state, bucket.filled)
        for name in rounded:
            shape = bucket.shape if is_uniform else tuple(state[name].shape)
            state |= rounding.zeros(name, shape, self._state_dtype)
        state |= {k: bucket.per_member([state[k]] * len(bucket.weights)) for k in bucket.scalars}
        return state | ({MASTER: w} if is_narrow(first) else {})

    def _can_round(self, bucket: Bucket, name: str, x: Tensor, w: Tensor) -> bool:
        """Whether it is large, has a number for each weight, and starts at 0 as an average does."""
        return (
            self._state_dtype != "float32"
            and not bucket.packed
            and math.prod(bucket.shape) >= rounding.FROM_SIZE
            and name not in self._kernels.rule.precise_state
            and dtype_of(x) == "float32"
            and len(x.shape) > 1
            and math.prod(x.shape) == math.prod(w.shape)
            and not ops.any(ops.not_equal(x, 0))
        )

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
        if self.skipped is not None:
            self.skipped.assign(0)
        common = self._first_common()
        assign(self.shared, common["shared"])
        for bucket in self.buckets:
            assign(bucket.state, self._first_state(bucket, common))
        for weight, extras in zip(self.weights, self.extras, strict=True):
            assign(extras, self._first_extras(weight))

    def export(self) -> Arrays:
        arrays = {f"shared.{name}": to_array(v) for name, v in self.shared.items()}
        arrays["missed"] = to_array(self.missed)
        if self.skipped is not None:
            arrays["skipped"] = to_array(self.skipped)
        for bucket in self.buckets:
            for name, variable in bucket.state.items():
                members = bucket.split_array(to_array(variable), name in bucket.scalars)
                arrays |= {f"{p}.{name}": x for p, x in zip(bucket.positions, members, strict=True)}
        for position, extras in enumerate(self.extras):
            arrays |= {f"{position}.{name}": to_array(v) for name, v in extras.items()}
        return arrays

    def restore(self, arrays: Mapping[str, np.ndarray], sources: Sequence[int]) -> None:
        """Load all of the state, or raise and load none. Weight i is `sources[i]` in the arrays."""
        pairs = [(v, arrays[f"shared.{name}"]) for name, v in self.shared.items()]
        pairs.append((self.missed, arrays["missed"][list(sources)]))
        if self.skipped is not None:
            pairs.append((self.skipped, arrays.get("skipped", np.zeros((), "int32"))))
        for bucket in self.buckets:
            found = self._saved_state(bucket, arrays, [sources[p] for p in bucket.positions])
            for name, x in found.items():
                pairs.append((bucket.state[name], x.reshape(tuple(bucket.state[name].shape))))
        for source, extras in zip(sources, self.extras, strict=True):
            pairs += [(v, arrays[f"{source}.{name}"]) for name, v in extras.items()]
        for variable, value in pairs:
            variable.assign(value)

    def _saved_state(
        self, bucket: Bucket, arrays: Mapping[str, np.ndarray], sources: list[int]
    ) -> Arrays:
        """A bucket's state, whichever `state_dtype` it was saved in."""
        scales = {name + rounding.SCALE for name in bucket.traits.rounded} & bucket.state.keys()
        found: Arrays = {}
        for name in bucket.state:
            keys = [f"{source}.{name}" for source in sources]
            if name in scales or (name == MASTER and keys[0] not in arrays):
                continue
            is_int8 = name + rounding.SCALE in scales
            if is_int8 and keys[0] + rounding.SCALE in arrays:
                found |= {name + end: arrays[keys[0] + end] for end in ("", rounding.SCALE)}
                continue
            members = [_in_full(arrays, key) for key in keys]
            found[name] = bucket.join_arrays(members, name in bucket.scalars)
            if is_int8:
                x, step = ops.convert_to_tensor(found[name]), ops.zeros((), "int32")
                found |= {k: to_array(v) for k, v in rounding.encode(name, x, "int8", step).items()}
        return found


def _in_full(arrays: Mapping[str, np.ndarray], key: str) -> np.ndarray:
    if arrays[key].dtype != np.int8 or key + rounding.SCALE not in arrays:
        return arrays[key]
    stored = (ops.convert_to_tensor(arrays[key + end]) for end in ("", rounding.SCALE))
    return to_array(rounding.decode(*stored))


def to_array(variable: Variable) -> np.ndarray:
    # HDF5 has no bfloat16, and float32 holds it exactly.
    narrow = dtype_of(variable) == "bfloat16"
    return np.asarray(ops.convert_to_numpy(ops.cast(variable, "float32") if narrow else variable))
