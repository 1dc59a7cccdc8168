"""The variables that a rule needs, and their first values."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from ..backend import Tensor, Tensors, Variable, dtype_of, stepping, storage, working_dtype
from ..backend.base import layout_of
from ..backend.keras_internals import new_variable, settings_variable
from ..model.selection import path_of
from . import averages, rounding
from .buckets import MASTER, SMALL, Bucket, Pack, Stack, Traits, is_narrow, without_padding
from .grouping import form_buckets, take_turns
from .kernels import Common, Kernels

SUM = "gradient_sum"


class Layout(NamedTuple):
    """The weights to train, with their traits. `depths` is empty without `layer_decay`."""

    weights: list[Variable]
    traits: list[Traits]
    depths: list[int]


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

    def __init__(self, kernels: Kernels, layout: Layout, calls: Variable) -> None:
        self.weights, self.traits, self.depths = weights, traits, depths = layout
        self.calls, self._kernels = calls, kernels
        self._state_dtype = kernels.settings.values["state_dtype"]
        self._depths = ops.convert_to_tensor(depths, "int32") if depths else None
        self._always = ops.convert_to_tensor(True)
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
        pack_limit = SMALL if self._state_dtype == "float32" else rounding.FROM_SIZE - 1
        largest = functools.partial(self._largest_tensor, common)
        self.buckets = form_buckets(kernels.rule, weights, trained, pack_limit, largest)
        self.bucket_of = {p: bucket for bucket in self.buckets for p in bucket.positions}
        for bucket in self.buckets:
            bucket.state = self._create(
                self._first_state(bucket, common), bucket.weights[0], bucket.layout
            )
        take_turns([x for x in self.buckets if isinstance(x, Stack)])
        with storage.on(storage.device_of(weights[0]) if weights else None):
            self.shared = self._create(common["shared"])
        self.extras = [
            self._create(self._first_extras(w), w, lambda _, w=w: layout_of(w)) for w in weights
        ]
        self.variables.append(self.missed)
        self.skipped: Variable = None
        if kernels.settings.values["skip_nonfinite"]:
            (self.skipped,) = self._create({"skipped": ops.zeros((), dtype_of(calls))}).values()

    def _create(
        self,
        values: Tensors,
        weight: Variable = None,
        layout: Callable[..., Any] = lambda shape: None,
    ) -> dict[str, Variable]:
        prefix = "" if weight is None else f"{path_of(weight)}_".replace("/", "_").replace(":", "_")
        with storage.on(storage.device_of(weight)):
            created = {
                name: new_variable(prefix + name, x, layout(tuple(x.shape)))
                for name, x in values.items()
            }
        self.variables += created.values()
        return created

    def _number_vector(self) -> Tensor:
        return storage.as_tensor(self._kernels.settings.vector(), self.dtype)

    def refresh_numbers(self) -> None:
        self.numbers.assign(self._number_vector())

    def common(self, rate: Tensor) -> Common:
        """What a kernel needs besides its buckets."""
        calls = storage.read(self.calls)
        batches = self._kernels.settings.values["gradient_accumulation_steps"]
        common: Common = {
            "numbers": storage.read(self.numbers),
            "updates": calls // batches if batches else calls,
            "missed": storage.read(self.missed),
            "due": ops.equal((calls + 1) % batches, 0) if batches else self._always,
            "rate": storage.as_tensor(rate, self.dtype),
            "shared": {name: storage.read(v) for name, v in self.shared.items()},
        }
        return common if self._depths is None else common | {"depth": self._depths}

    def _first_common(self) -> Common:
        common = self.common(rate=0.0)
        h = self._kernels.hyperparameters(common, self.dtype)
        return common | {"shared": dict(self._kernels.rule.init_shared(h))}

    def _largest_tensor(self, common: Common, weight: Variable, traits: Traits) -> int:
        w = ops.cast(storage.first_value(weight), working_dtype(weight))
        state = self._kernels.rule.init(
            w, self._kernels.hyperparameters(common, dtype_of(w), traits)
        )
        return max(math.prod(x.shape) for x in (w, *state.values()))

    def _first_state(self, bucket: Bucket, common: Common) -> Tensors:
        first, rule = bucket.weights[0], self._kernels.rule
        weights = [ops.cast(storage.first_value(w), working_dtype(w)) for w in bucket.weights]
        # One variable stands for a stack. State from the weights is made again at the first step.
        w = bucket.join(weights) if isinstance(bucket, Pack) else weights[0]
        h = self._kernels.hyperparameters(common, working_dtype(first), bucket.traits)
        # To see which state depends on the weights, `init` runs on two inputs. For an elementwise
        # rule those can be tiny, which saves memory, and saves JAX from compiling for each shape.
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
        state = without_padding(state, bucket.constants.get("filled"))
        for name in rounded:
            shape = bucket.shape if is_uniform else tuple(state[name].shape)
            state |= rounding.zeros(name, shape, self._state_dtype)
        for name, x in state.items():
            if name in bucket.scalars:
                state[name] = bucket.join_scalars([x] * len(weights))
            elif isinstance(bucket, Stack):
                state[name] = ops.broadcast_to(x, (bucket.shape[0], *x.shape))
        return state | ({MASTER: bucket.join(weights)} if is_narrow(first) else {})

    def _can_round(self, bucket: Bucket, name: str, x: Tensor, w: Tensor) -> bool:
        """Whether it is large, has a number for each weight, and starts at 0 as an average does."""
        return (
            self._state_dtype != "float32"
            and not isinstance(bucket, Pack)
            and math.prod(bucket.weights[0].shape) >= rounding.FROM_SIZE
            and name not in self._kernels.rule.precise_state
            and dtype_of(x) == "float32"
            and len(x.shape) > 1
            and math.prod(x.shape) == math.prod(w.shape)
            and not ops.any(ops.not_equal(x, 0))
        )

    def _first_extras(self, weight: Variable) -> Tensors:
        settings, values = self._kernels.settings.values, {}
        if settings["gradient_accumulation_steps"]:
            values[SUM] = ops.zeros(tuple(weight.shape), working_dtype(weight))
        if settings["use_ema"] and not getattr(weight, "overwrite_with_gradient", False):
            values |= averages.first_values(weight)
        return values

    @stepping.unrecorded
    def reset(self) -> None:
        def assign(variables: dict[str, Variable], values: Tensors) -> None:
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
