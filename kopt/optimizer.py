"""The base class of every kopt optimizer."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import keras
from keras import ops

from . import averages, backend, saving, selection
from .backend import Tensor, Variable
from .configurable import Configurable
from .engine import SUM, Engine
from .layout import Kind
from .rules import Hyperparameters, State, Update
from .settings import POSITIVE, flag, number, patterns, size


class _CommonSettings(Configurable, keyword_only=True):
    """The arguments that every Keras optimizer takes, and two of kopt's own."""

    _: KW_ONLY
    weight_decay: float | None = number(None, neutral=0.0, fixed_at="never")
    exclude_from_weight_decay: Any = patterns()
    clipnorm: float | None = number(None, POSITIVE, neutral=math.inf, fixed_at="step")
    clipvalue: float | None = number(None, POSITIVE, neutral=math.inf, fixed_at="step")
    global_clipnorm: float | None = number(None, POSITIVE, neutral=math.inf, fixed_at="step")
    use_ema: bool = flag(False)
    ema_momentum: float = number(0.99, "[0, 1]")
    ema_overwrite_frequency: int | None = number(None, "[1, inf)", whole=True, fixed_at="step")
    loss_scale_factor: float | None = number(None, POSITIVE, neutral=1.0, fixed_at="step")
    gradient_accumulation_steps: int | None = size(None, minimum=2)
    fuse: bool = flag(True)


@dataclass
class _BeforeBuild:
    """What waits for `build`. As plain attributes, Keras would take these for optimizer state."""

    excluded: list[Variable] = field(default_factory=list)
    loaded: saving.Arrays = field(default_factory=dict)
    progress_before_loading: saving.Arrays = field(default_factory=dict)


class Optimizer(_CommonSettings):
    """A Keras optimizer made from a pure update rule.

    A subclass declares its hyperparameters with `number` and `flag`, and writes `init` and `rule`.
    This class does the rest: the constructor, validation, state, dtypes, sparse gradients,
    clipping, weight decay, accumulation, replicas, fusing and saving.

    Attributes:
        elementwise: Whether each weight's step depends on that weight alone. If so, small
            variables without a plan are stepped together.
        rests_without_gradient: Whether a zero gradient changes neither weight nor state. If so, a
            sparse gradient costs only its rows.
        applies_weight_decay: Whether the rule uses `h.weight_decay` itself. If not, each step
            also takes learning_rate × weight_decay × w.
        keeps_average: Whether `to_average` and `to_training` are defined.
        rate_range: The learning rates that `kopt compare` tries first.
    """

    elementwise: ClassVar[Any] = False
    rests_without_gradient: ClassVar[Any] = False
    applies_weight_decay: ClassVar[bool] = False
    keeps_average: ClassVar[bool] = False
    rate_range: ClassVar[tuple[float, float]] = (1e-4, 1e-1)

    first_rate = ""
    _is_loss_scaled = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "update_step" in vars(cls):
            raise TypeError(f"{cls.__name__} overrides `update_step`; override `rule` instead.")
        package = "kopt" if cls.__module__.startswith("kopt.") else "Custom"
        keras.saving.register_keras_serializable(package)(cls)

    # What an algorithm defines.

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        """A variable's first state. If it depends on `w`, it is made again at the first step."""
        return State()

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        """The step to subtract from the weights, and the new state."""
        raise NotImplementedError(f"{type(self).__name__} must define `rule`.")

    def plan(self, variables: Sequence[Variable]) -> Sequence[Hashable]:
        """A choice for each variable, such as its shape as a matrix. Rules see it as `h.plan`."""
        return [None] * len(variables)

    def init_shared(self, h: Hyperparameters) -> State:
        """The first state of all variables together. Rules see it as `h.shared`."""
        return State()

    def measure(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> State:
        """Terms that are summed over every weight before `share` runs."""
        raise NotImplementedError

    def share(self, totals: State, h: Hyperparameters) -> State:
        """The new shared state, from the sums of `measure`. It runs before `rule`."""
        raise NotImplementedError

    def to_average(self, g: None, w: Tensor, state: State, h: Hyperparameters) -> Update:
        """Like `rule`: the step from the training weights to the ones to evaluate."""
        raise NotImplementedError

    def to_training(self, g: None, w: Tensor, state: State, h: Hyperparameters) -> Update:
        """Like `rule`: the step back to the weights at which gradients are taken."""
        raise NotImplementedError

    def full_step(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        """The rule, with the cautious mask and decoupled weight decay."""
        step, state = self.rule(g, w, state, h)
        if getattr(self, "cautious", False):
            agrees = ops.cast(ops.sign(step) * ops.sign(g) > 0, backend.dtype_of(step))
            step = step * agrees / ops.maximum(ops.mean(agrees), 1e-3)
        if h.decays and not self.applies_weight_decay:
            step = step + h.learning_rate * h.weight_decay * w
        return step, state

    # What Keras and users call.

    @functools.cached_property
    def _waiting(self) -> _BeforeBuild:
        return _BeforeBuild()

    @property
    def algorithm(self) -> str:
        return type(self).__name__

    @property
    def is_lazy(self) -> bool:
        return getattr(self, "lazy", False)

    def select(self, argument: str, variables: Sequence[Variable]) -> set[int]:
        """The positions that a `patterns` field names."""
        paths = [selection.path_of(v) for v in variables]
        # A saved pattern was checked once, and may name a layer that has been frozen since.
        return selection.select(argument, self.settings.values[argument], paths, not self.is_copy)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:  # type: ignore[misc]
        """Add variables, or names of variables or layers, to those that don't decay."""
        if self.built:
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        if isinstance(var_names, str):
            var_names = [var_names]
        known = self.settings.values["exclude_from_weight_decay"]
        self.settings.set("exclude_from_weight_decay", [*known, *(var_names or ())])
        self._waiting.excluded += var_list or ()

    def build(self, variables: Sequence[Variable]) -> None:
        if self.built:
            return
        variables = list(variables)
        self._name_excluded_variables(variables)
        excluded = self.select("exclude_from_weight_decay", variables)
        # Outside TensorFlow, only its name tells that a variable is read by rows.
        kinds = [
            Kind(plan, i not in excluded, self.is_lazy and v.name == "embeddings")
            for i, (v, plan) in enumerate(zip(variables, self.plan(variables), strict=True))
        ]
        self.settings.reach("build")
        with backend.eagerly():
            engine = self._engine = Engine(self, variables, kinds)
            self.widen_learning_rate(engine.dtype)
            self.first_rate = self.first_rate or saving.describe_rate(self)
            self.settings.on_change = engine.refresh_numbers
            extras = [[e.get(name) for e in engine.extras] for name in (averages.AVERAGE, SUM)]
            self.adopt(variables, *extras)
            if self._waiting.loaded and not saving.restore(self, engine, self._waiting.loaded):
                self._set_progress(self._waiting.progress_before_loading)
        self._waiting = _BeforeBuild()

    def _name_excluded_variables(self, variables: list[Variable]) -> None:
        """Turn excluded variables into patterns, which can be saved."""
        keys = {self.key(v) for v in self._waiting.excluded}
        paths = [selection.path_of(v) for v in variables]
        found = [i for i, v in enumerate(variables) if self.key(v) in keys]
        self.exclude_from_weight_decay(var_names=[selection.pattern_for(i, paths) for i in found])

    def _begin_step(self) -> None:
        self.settings.reach("step")
        self.has_stepped = True

    @backend.unrecorded
    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        """Update the variables from their gradients; `None` leaves a variable as it is."""
        if len(grads) == 0:
            return
        if trainable_variables is None and not self.built:
            raise ValueError("Pass the variables too, or call `build(variables)` first.")
        variables = list(
            self.model_variables if trainable_variables is None else trainable_variables
        )
        if len(grads) != len(variables):
            raise ValueError(f"Received {len(grads)} gradients for {len(variables)} variables.")
        self.build(variables)
        self._begin_step()
        found: dict[int, Tensor] = {}
        for gradient, variable in self.trainable_pairs(grads, variables):
            position = self.position(variable)
            if position in found:
                gradient = sum(backend.dense(g, variable) for g in (gradient, found[position]))
            found[position] = gradient
        self.on_every_copy(self._step, backend.sum_over_replicas(found))

    def _step(self, gradients: dict[int, Tensor]) -> None:
        if self._is_loss_scaled and backend.replica_count() > 1:
            # Keras's `LossScaleOptimizer` only looks for an overflow on the first replica.
            finite = backend.all_finite(list(gradients.values()))
            ops.cond(finite, lambda: self._engine.step(gradients), lambda: None)
        else:
            self._engine.step(gradients)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loss_scale_factor" and "settings" in vars(self):
            # A loss-scaling wrapper clears this on its inner optimizer, and leaves no other sign.
            self._is_loss_scaled = value is None
        super().__setattr__(name, value)

    @backend.unrecorded
    def update_step(self, gradient: Tensor, variable: Variable, learning_rate: Any) -> None:
        """Run the rule, with weight decay, on one variable. Only `apply` counts the update."""
        self.build([variable])
        self._begin_step()
        self._engine.update_one(self.position(variable), gradient, learning_rate)

    def scale_loss(self, loss: Tensor) -> Tensor:
        if not (self.built and self.settings.is_on("loss_scale_factor")):
            return super().scale_loss(loss)
        index = list(self.settings.numbers()).index("loss_scale_factor")
        return loss * ops.cast(backend.read(self._engine.numbers)[index], backend.dtype_of(loss))

    @backend.unrecorded
    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Put the averaged weights, if there are any, into the model. `fit` ends with this."""
        if self.built and (self.use_ema or self.keeps_average):
            self.on_every_copy(lambda: self._engine.finalize([*map(self.position, var_list)]))

    @backend.unrecorded
    def swap_weights(self, averaged: bool, var_list: Sequence[Variable] | None = None) -> None:
        """Move a Schedule-Free model to its averaged or its training weights, if not there yet."""
        if self.built and self.keeps_average:
            positions = [
                *map(self.position, self.model_variables if var_list is None else var_list)
            ]
            rule = self.to_average if averaged else self.to_training
            self.on_every_copy(lambda: self._engine.move(rule, positions))

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        paths = [selection.path_of(v) for v in self._waiting.excluded]
        config["exclude_from_weight_decay"] += [selection.pattern_for_path(x) for x in paths]
        return config

    def set_weights(self, weights: Sequence[Any]) -> None:
        super().set_weights(weights)
        self._engine.refresh_numbers()

    def save_own_variables(self, store: Any) -> None:
        state = self._waiting.loaded or saving.export_state(
            self, self._engine if self.built else None
        )
        for name, array in (state | saving.export_progress(self)).items():
            store[name] = array

    def load_own_variables(self, store: Any) -> None:
        if self.built:
            # A wrapper loads its inner optimizer's variables by position, these among them.
            self._engine.refresh_numbers()
        arrays = saving.read_store(self, store)
        if arrays is None or (self.built and not saving.restore(self, self._engine, arrays)):
            return
        if not self.built:
            self._waiting.loaded = arrays
            self._waiting.progress_before_loading = saving.export_progress(self)
        self._set_progress(arrays)

    def _set_progress(self, arrays: saving.Arrays) -> None:
        self.call_counter.assign(arrays["calls"])
        if "learning_rate" in arrays and isinstance(self.rate_source, keras.Variable):
            self.learning_rate = float(arrays["learning_rate"])


class MomentumMethod(Optimizer, keyword_only=True):
    """An optimizer that can be `cautious` (Liang et al., 2024).

    A cautious step leaves out the weights whose step and gradient disagree in sign, and divides
    the rest by the share that agree, or by 0.001 if that is more.
    """

    _: KW_ONLY
    cautious: bool = flag(False)

    @property
    def elementwise(self) -> bool:
        return not self.cautious
