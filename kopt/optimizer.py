"""The base class of every kopt optimizer."""

import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, ClassVar

import keras
from keras import ops

from . import docstrings
from .backend import Tensor, Variable, dtype_of, replicas, sparsity, stepping, storage
from .backend import keras_internals as internals
from .engine.gradients import all_finite
from .model.binding import Binding
from .model.norms import keep_statistics_finite
from .model.roles import Role, as_matrix
from .model.selection import path_of, pattern_for_path
from .rules import Hyperparameters, Rule, State, Update
from .rules.fields import Field, Values
from .rules.matrices import Matrix
from .settings.declaration import COMMON, DESCRIPTIONS, Declaration
from .settings.rate import RATE, Rate
from .settings.values import Settings
from .state import summary
from .state.lifecycle import OptimizerState


class Optimizer(keras.optimizers.Optimizer):
    """A Keras optimizer made from a pure update rule.

    A subclass declares its hyperparameters with `number` and `flag`, and writes `init` and `rule`.
    This class does the rest: the constructor, validation, state, dtypes, sparse gradients,
    clipping, weight decay, accumulation, replicas, fusing and saving. For that it holds `settings`,
    a `rate`, its `state` and a `binding` to the model, so a hyperparameter can't have those names.

    Attributes:
        elementwise: Whether each weight's step depends on that weight alone. If so, a step can
            take some rows at a time.
        packable: Whether an elementwise rule also works if `h.t` and `h.learning_rate` differ from
            row to row, which `ops.cond` doesn't. If so, small variables are stepped together.
        stackable: Whether, for a variable whose plan is a `Matrix`, the rule also works on a stack
            of such variables along a new first axis. If so, those of one shape are stepped
            together. A class that overrides the rule must declare this again.
        factorizes: Whether the rule may factorize a matrix. If not, TensorFlow fuses a stack's step
            with XLA, which has no LAPACK.
        rests_without_gradient: Whether a zero gradient changes neither weight nor state. If so, a
            sparse gradient costs only its rows.
        applies_weight_decay: Whether the rule uses `h.weight_decay` itself. If not, each step
            also takes `decay_step`.
        keeps_average: Whether `to_average` and `to_training` are defined.
        precise_state: The names of state that must stay in float32, whatever `state_dtype` is.
        squared_state: The names of state that averages squares, and so is never negative. In int8,
            it gets the wider range that squares need.
        largest_gradient: A larger finite entry of a float32 gradient counts as this, so that its
            square doesn't overflow. None for a rule that takes no squares.
        constrain: For a rule whose state holds other copies of the weights, a method like `rule`
            that gets a variable's constraint in place of `g`, and projects all the copies.
        rate_range: The learning rates that `kopt compare` tries first.
        is_loss_scaled: Whether a `LossScaleOptimizer` holds it. That wrapper sets this.
    """

    elementwise: ClassVar[bool] = False
    packable: ClassVar[bool] = False
    factorizes: ClassVar[bool] = True
    # These three may be properties, if they depend on a setting.
    stackable: Any = False
    rests_without_gradient: Any = False
    precise_state: Any = ()
    squared_state: ClassVar[Collection[str]] = ()
    largest_gradient: ClassVar[float | None] = 2.0**60
    constrain: Any = None
    applies_weight_decay: ClassVar[bool] = False
    keeps_average: ClassVar[bool] = False
    rate_range: ClassVar[tuple[float, float]] = (1e-4, 1e-1)
    declaration: ClassVar[Declaration] = COMMON
    is_loss_scaled = False
    # Whether loaded state, which waits for `build`, has been asked for its training weights.
    _is_to_train = False

    def __init_subclass__(cls, keyword_only: bool = False, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "update_step" in vars(cls):
            raise TypeError(f"{cls.__name__} overrides `update_step`; override `rule` instead.")
        if "stackable" not in vars(cls) and vars(cls).keys() & {"rule", "decay_step", "as_rule"}:
            cls.stackable = False
        own = {name: x for name, x in vars(cls).items() if isinstance(x, Field)}
        for name in own:
            if name in ("settings", "rate", "state", "binding"):
                raise TypeError(f"Every optimizer has a `{name}`. Rename {cls.__name__}'s field.")
            delattr(cls, name)
        cls.declaration = cls.declaration.extended(own, keyword_only)
        _document(cls)
        package = "kopt" if cls.__module__.startswith("kopt.") else "Custom"
        keras.saving.register_keras_serializable(package)(cls)

    def __init__(self, *args: Any, name: str | None = None, **kwargs: Any) -> None:
        given = self.declaration.signature().bind_partial(*args).arguments
        for repeated in given.keys() & kwargs.keys():
            raise TypeError(f"{type(self).__name__} got two values for `{repeated}`.")
        given |= kwargs
        rate_was_given = "learning_rate" in given
        rate = given.pop("learning_rate", self.declaration.default_rate)
        rate = rate if callable(rate) else RATE.check("learning_rate", rate)
        settings = Settings(self.declaration.fields, given, self.check_settings)
        # A saved model must open, however it was trained.
        if not internals.is_loading():
            self.check_settings(settings.values)
        super().__init__(learning_rate=rate, name=name)
        # Keras's constructor has left plain attributes, which would hide the settings.
        for key in settings.fields:
            self.__dict__.pop(key, None)
        self.settings = settings
        self.binding = Binding()
        settings.before_change = self.binding.take_state_back
        self.rate = Rate(self, settings, rate, rate_was_given)
        self.state = OptimizerState(self, settings, self.rate, self.binding)

    # What an algorithm overrides.

    def init(self, w: Tensor, h: Hyperparameters) -> State:
        """A variable's first state. If it depends on `w`, it is made again at the first step."""
        return State()

    def rule(self, g: Tensor, w: Tensor, state: State, h: Hyperparameters) -> Update:
        """From the gradient `g`, the step to subtract from the weights `w`, and the new state."""
        raise NotImplementedError(f"{type(self).__name__} must define `rule`.")

    def decay_step(self, w: Tensor, h: Hyperparameters) -> Tensor:
        """What decoupled weight decay adds to the step of a variable that isn't excluded."""
        return h.learning_rate * h.weight_decay * w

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

    def as_rule(self) -> Rule:
        """The algorithm's methods and attributes as one value. Override it to wrap a rule."""
        return Rule.of(self, lazy=self.settings.values.get("lazy", False))

    def check_settings(self, values: Values) -> None:
        """Raise a `ValueError` if the rule can't work with these values, though each is in range.

        It runs in the constructor, after each change and for each group, so don't read `self`.
        """

    def describe(self, plan: Hashable, values: Values) -> summary.Description:
        """For `summary`: the name of a variable's rule, its factor on the rate, and its decay."""
        name = type(self).__name__
        return name if plan is None else f"{name} {plan}", 1.0, values["weight_decay"]

    @property
    def algorithm_name(self) -> str:
        """Saved with the state, which loads only into an optimizer that has the same."""
        return type(self).__name__

    # What an algorithm can call.

    def roles(self, variables: Sequence[Variable]) -> list[Role]:
        """What each variable is to the model, for `plan` to choose by.

        Args:
            variables: Some of the model's variables.
        """
        return self.binding.roles(variables)

    def matrices(self, variables: Sequence[Variable]) -> list[Matrix | None]:
        """Each kernel or table as a `Matrix`, and None for the rest, for `plan` to return.

        Args:
            variables: Some of the model's variables.
        """
        return list(map(as_matrix, variables, self.roles(variables)))

    def select_variables(self, field: str, variables: Sequence[Variable]) -> set[int]:
        """The positions of the `variables` that a field of patterns names, for `plan`."""
        return self.binding.select(field, self.settings.values[field], variables)

    def wrap(self, inner: "Optimizer", fields: dict[str, Field], values: dict[str, Any]) -> None:
        """In a wrapper's constructor: keep `inner` as `self.optimizer`, and share its settings.

        Args:
            inner: A new optimizer, whose rate and model become this one's too.
            fields: The wrapper's own hyperparameters, which are added to the shared ones.
            values: A value for each of those, and for any others that should change.
        """
        if inner.built or inner._is_wrapped or fields.keys() & inner.settings.fields.keys():
            raise ValueError(f"{type(self).__name__} needs a new optimizer that nothing wraps yet.")
        inner.settings.fields |= fields
        inner.rate.share_with(self)
        self.optimizer, self.settings, self.rate = inner, inner.settings, inner.rate
        self.binding = inner.binding
        self.state = OptimizerState(self, self.settings, self.rate, self.binding)
        self.state.excluded = inner.state.excluded
        for name, value in values.items():
            if name == "learning_rate":
                self.rate.set(value)
            else:
                self.settings.set(name, value)

    @property
    def _is_wrapped(self) -> bool:
        return self.rate.optimizers[-1] is not self

    # Settings.

    def __getattr__(self, name: str) -> Any:
        settings = vars(self).get("settings")
        if settings is None or name not in settings.fields:
            raise AttributeError(f"{type(self).__name__} has no attribute `{name}`.")
        return settings.values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        settings = vars(self).get("settings")
        if settings is not None and name in settings.fields:
            settings.set(name, value)
        else:
            super().__setattr__(name, value)

    def _get_rate(self) -> Tensor:
        """The current rate. A schedule counts updates, not accumulated batches."""
        return self.rate.at(self.iterations) if self.rate.is_scheduled else self.rate.source

    # Not typed as a property, so that a subclass can declare it as a field.
    learning_rate: Tensor = property(_get_rate, lambda self, rate: self.rate.set(rate))

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Collection[str] | None = None
    ) -> None:
        """Add to the variables that don't decay, before the optimizer is built.

        Args:
            var_list: Variables.
            var_names: Patterns for the names of variables or layers.
        """
        if self.built:
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        self.settings.extend("exclude_from_weight_decay", var_names)
        self.state.excluded += var_list or ()

    def bind(self, model: keras.Model, inputs: Any = None) -> None:
        """Tell the optimizer which model its variables belong to. `compile` does this by itself.

        Call it in a custom loop, before the optimizer is built. It doesn't keep the model alive.

        Args:
            model: The whole model, even if the optimizer trains only a part of it.
            inputs: A batch of its inputs, for a model that doesn't know their dtypes or lengths.
        """
        if not isinstance(model, keras.Layer):
            raise TypeError(f"`bind` takes a Keras model. Received: model={model!r}")
        self.binding.bind(model, inputs)
        if self.skip_nonfinite:
            keep_statistics_finite(model)

    def get_config(self) -> dict[str, Any]:
        rate = super().get_config()["learning_rate"]
        config = {name: self.settings.values[name] for name in self.declaration.fields}
        config = {name: list(x) if isinstance(x, tuple) else x for name, x in config.items()}
        config["groups"] = [group.get_config() for group in config["groups"]]
        excluded = [pattern_for_path(path_of(v)) for v in self.state.excluded]
        config["exclude_from_weight_decay"] += excluded
        rate = rate if self.rate.is_scheduled else self.rate.as_typed()
        return {"name": self.name, "learning_rate": rate, **config}

    # State.

    def build(self, variables: Sequence[Variable]) -> None:
        """Create the state for these variables."""
        if not self.built:
            self.state.build(list(variables))
            if self._is_to_train and replicas.replica_count() == 1:
                with stepping.eagerly():
                    self.swap_weights(averaged=False)

    def reset(self) -> None:
        """Forget all state and the step count, as if new. Settings and the current rate stay.

        The model's weights aren't touched, and nothing is compiled again.
        """
        self.state.reset()

    def save_own_variables(self, store: Any) -> None:
        for name, array in self.state.export().items():
            store[name] = array

    def load_own_variables(self, store: Any) -> None:
        # Keras also visits an inner optimizer, whose wrapper has loaded all there is.
        if not self._is_wrapped:
            self.state.load(store)

    @property
    def skipped_steps(self) -> int:
        """How many steps `skip_nonfinite` has skipped."""
        counter = self.state.engine.memory.skipped if self.built else None
        return 0 if counter is None else int(ops.convert_to_numpy(counter))

    def summary(
        self, variables: Sequence[Variable] | None = None, print_fn: Callable[[str], Any] = print
    ) -> None:
        """Print each variable's rule, rate, weight decay and the size of its state.

        Args:
            variables: By default, those that the optimizer was built for, or else those that its
                model trains now. It isn't built by this.
            print_fn: What to print the text with.
        """
        if self.built:
            memory = self.state.engine.memory
        else:
            weights = self.binding.trainable() if variables is None else variables
            memory = self.state.preview(list(weights))
        text = summary.table(memory, self.settings, self.describe, self.rate, variables)
        if not self.built:
            self.settings.form_cohorts([])
        print_fn(text)

    # Stepping.

    @stepping.unrecorded
    def apply(
        self, grads: Sequence[Tensor], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
        """Take one step.

        Args:
            grads: A gradient for each variable; `None` leaves a variable as it is.
            trainable_variables: By default, those that the optimizer was built for.
        """
        if len(grads) == 0:
            return
        if trainable_variables is None and not self.built:
            raise ValueError("Pass the variables too, or call `build(variables)` first.")
        variables = list(trainable_variables or internals.trained_by(self))
        if len(grads) != len(variables):
            raise ValueError(f"Received {len(grads)} gradients for {len(variables)} variables.")
        self._begin_step(variables)
        self.rate.require_length()
        gradients = replicas.sum_over_replicas(self._by_position(grads, variables))
        self._on_every_copy(self._step, gradients)

    def _step(self, gradients: dict[int, Tensor]) -> None:
        def step() -> None:
            self.state.engine.step(gradients, self.learning_rate)

        if self.is_loss_scaled and replicas.replica_count() > 1:
            # Keras's `LossScaleOptimizer` only looks for an overflow on the first replica.
            ops.cond(all_finite(gradients.values()), step, lambda: None)
        else:
            step()

    def _begin_step(self, variables: Sequence[Variable]) -> None:
        if "step" not in self.settings.stages:
            self.build(variables)
            self.state.begin_step()
        self.state.revive_adapters()

    def _on_every_copy(self, update: Callable[..., None], *args: Any) -> None:
        replicas.on_every_copy(internals.call_counter(self), update, *args)

    def _by_position(self, grads: Sequence[Tensor], variables: list[Variable]) -> dict[int, Tensor]:
        memory = self.state.engine.memory
        is_all = len(variables) == len(memory.bucket_of) == len(memory.weights)
        if is_all and all(map(operator.is_, variables, memory.weights)):
            # The usual case, in which Keras's checks would take as long as a small step.
            found = {position: g for position, g in enumerate(grads) if g is not None}
            if len(found) == len(grads):
                return found
        grads, variables = internals.without_missing(self, grads, variables)
        found, positions = {}, internals.positions(self, variables)
        for position, g, v in zip(positions, grads, variables, strict=True):
            if position in found:
                g = sparsity.dense(g, v) + sparsity.dense(found[position], v)
            found[position] = g
        return found

    @stepping.unrecorded
    def update_step(self, gradient: Tensor, variable: Variable, learning_rate: Tensor) -> None:
        """Run the rule, with weight decay, on one variable. Only `apply` counts the update.

        Args:
            gradient: The variable's gradient.
            variable: The variable to update.
            learning_rate: The rate for this update.
        """
        self._begin_step([variable])
        (position,) = internals.positions(self, [variable])
        self.state.engine.update_one(position, gradient, learning_rate)

    def scale_loss(self, loss: Tensor) -> Tensor:
        if not (self.built and self.settings.is_on("loss_scale_factor")):
            return super().scale_loss(loss)
        numbers = storage.read(self.state.engine.memory.numbers)
        index = list(self.settings.numbers()).index("loss_scale_factor")
        return loss * ops.cast(numbers[index], dtype_of(loss))

    @stepping.unrecorded
    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Put the averaged weights, if any, into `var_list`, as `fit` does last."""
        if self.built and (self.use_ema or self.keeps_average):
            self._on_every_copy(self.state.engine.finalize, internals.positions(self, var_list))

    @stepping.unrecorded
    def swap_weights(self, averaged: bool, var_list: Sequence[Variable] | None = None) -> None:
        """Move a Schedule-Free model to its averaged or its training weights, if not there yet.

        Args:
            averaged: True for the weights to evaluate, and False for those to train.
            var_list: The variables to move; all by default.
        """
        if not self.built:
            self._is_to_train = self.state.is_waiting and not averaged
        elif self.keeps_average:
            variables = internals.trained_by(self) if var_list is None else var_list
            positions = internals.positions(self, variables)
            self._on_every_copy(self.state.engine.swap, averaged, positions)


def _document(cls: type[Optimizer]) -> None:
    """Give `help` and `inspect` the arguments that the class's fields make."""
    has_own_constructor = cls.__init__ is not Optimizer.__init__
    cls.__signature__ = None if has_own_constructor else cls.declaration.signature()
    cls.__doc__ = docstrings.with_all_arguments(cls, DESCRIPTIONS)


_document(Optimizer)
