"""The runner that compiles whole epochs for JAX."""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np
from jax import numpy as jnp

from kopt.backend.keras_internals import native_value, untrack
from kopt.integration.wrappers import inner_optimizer

from ...contenders.contender import Contender
from ...problems.splits import as_fit_gives, hash_arrays
from ...problems.streams import Split
from ...records import Trial, digest
from .. import probes
from ..backend.keras_internals import build_metrics, put_values
from ..backend.operations import on_device
from ..metrics import after_pass
from ..shared_model import SharedModel, StandInOptimizer
from .program import EpochProgram, Row
from .recorder import check_reports_loss
from .runner import EpochRunner

State = list[list[Any]]
Step = Callable[[Any, Any], tuple[dict[str, Any], Any]]


def _groups(model: keras.Model, *optimizers: Any) -> State:
    """The variables, as a step's state holds their values. A test step has no optimizer."""
    own = [x.variables for x in optimizers]
    return [model.trainable_variables, model.non_trainable_variables, *own, model.metrics_variables]


def _one_pass(
    step: Step, state: State, data: Any, order: Any, size: int, length: Any
) -> tuple[State, Any]:
    """The first `length` batches of the rows in `order`: whole ones, and then the short one.

    Returns the state, and the mean and the last of the losses that the steps report.
    """

    def run(rows: Any, carry: tuple[State, Any]) -> tuple[State, Any]:
        before, (total, examples, _) = carry
        logs, after = step(tuple(before), as_fit_gives(jax.tree.map(lambda x: x[rows], data)))
        check_reports_loss(logs)
        loss = jnp.mean(logs["loss"]).astype("float32")
        after = jax.tree.map(lambda x, old: jnp.asarray(x, old.dtype), [*map(list, after)], before)
        return after, jnp.stack([total + loss * len(rows), examples + len(rows), loss])

    count, carry = len(order) // size, (state, jnp.zeros(3, "float32"))
    batches, rest = order[: count * size].reshape(count, size), order[count * size :]
    if count:
        whole = jnp.minimum(length, count)
        carry = jax.lax.fori_loop(0, whole, lambda i, carry: run(batches[i], carry), carry)
    if len(rest):
        carry = jax.lax.cond(length > count, functools.partial(run, rest), lambda x: x, carry)
    state, (total, examples, last) = carry
    return state, (total / examples, last)


def _scope(groups: State, state: State) -> keras.StatelessScope:
    pairs = (zip(*x, strict=True) for x in zip(groups, state, strict=True))
    return keras.StatelessScope([pair for group in pairs for pair in group])


def _current(scope: keras.StatelessScope, groups: State) -> State:
    return [[*map(scope.get_current_value, group)] for group in groups]


class _Pass:
    """A compiled `function(state, *arguments) -> (state, logs)`, run on variables.

    The metrics are the state's last group. Each pass starts from their present values, which it
    leaves alone. Any group between the model's two and that one is overwritten, as it is the
    optimizer's alone.
    """

    def __init__(self, function: Callable[..., Any], groups: State) -> None:
        self._groups, metrics = groups[:-1], [v.numpy() for v in groups[-1]]
        self._names: list[str] = []

        def packed(weights: State, own: State, *arguments: Any) -> tuple[State, Any]:
            state, logs = function([*weights, *own, [*map(jnp.asarray, metrics)]], *arguments)
            self._names = list(logs)
            return state[:-1], jnp.array([jnp.asarray(x, float) for x in logs.values()])

        self._compiled = jax.jit(packed, donate_argnums=1)

    def _state(self) -> tuple[State, State]:
        values = [[*map(native_value, group)] for group in self._groups]
        return values[:2], values[2:]

    def __call__(self, *arguments: Any) -> Row:
        state, numbers = self._compiled(*self._state(), *arguments)
        for variables, values in zip(self._groups, state, strict=True):
            put_values(variables, values)
        return dict(zip(self._names, np.asarray(numbers).tolist(), strict=True))

    def compile(self, *arguments: Any) -> None:
        self._compiled.lower(*self._state(), *arguments).compile()


class _StoredProbe(probes.GradientProbe):
    """Keeps the norm among the optimizer's variables, since a call to the host would be slow."""

    def __init__(self, optimizer: Any, period: int) -> None:
        super().__init__(optimizer, period)
        self.norm = inner_optimizer(optimizer).add_variable((), dtype="float32", name="grad_norm")

    def _note(self, norm: Callable[[], Any]) -> None:
        noted = self.norm.value
        self.norm.assign(jax.lax.cond(self._is_due(), norm, lambda: noted))


class JaxProgram(EpochProgram):
    compiled_as, probe_kind = "xla", _StoredProbe
    probe: _StoredProbe

    def __init__(self, shared: SharedModel, contender: Contender, trial: Trial) -> None:
        super().__init__(shared, contender, trial)
        self._groups = _groups(self.model, self.optimizer)
        self.model.reset_metrics()
        self._pass = _Pass(self._epoch, self._groups)
        self._swaps = {
            x: _Pass(functools.partial(self._swapped, x), self._groups) for x in (True, False)
        }
        shapes = [v.shape for v in self.optimizer.variables]
        self._expand = jax.jit(
            lambda first: [
                jnp.broadcast_to(x, s).copy() for x, s in zip(first, shapes, strict=True)
            ]
        )
        self._pass.compile(on_device(self.split), next(self.split.epochs(0)), self.batches)

    def _epoch(
        self, state: State, data: Any, order: Any, length: Any
    ) -> tuple[State, dict[str, Any]]:
        step = self.probe.around(self.model.train_step)
        after, losses = _one_pass(step, state, data, order, self.batch_length, length)
        with _scope(self._groups, after):
            measured = self.measurements(state[0], self.probe.norm.value)
            return after, after_pass(self.model, *losses) | measured

    def _swapped(self, averaged: bool, state: State) -> tuple[State, dict[str, Any]]:
        with _scope(self._groups, state) as scope:
            super().swap_weights(averaged)
        return _current(scope, self._groups), {}

    def swap_weights(self, averaged: bool) -> None:
        self._swaps[averaged]()

    def _train(self, batches: Any, length: int) -> Row:
        return self._pass(on_device(self.split), batches, length)

    def _reset(self) -> None:
        variables = self.optimizer.variables
        # The old state goes first, so that there are never two.
        put_values(variables, [None] * len(variables))
        put_values(variables, self._expand(self._first_state))

    def as_saved(self) -> Any:
        untrack(self.inner, [self.probe.norm])
        return self.optimizer


class JaxRunner(EpochRunner):
    name, program_kind = "jax", JaxProgram

    def __init__(self, shared: SharedModel) -> None:
        super().__init__(shared)
        model, stand_in = self.model, StandInOptimizer(self.model)
        shared.use(stand_in)
        size = shared.problem.batch_size
        self._sample = jax.tree.map(lambda x: x[:size], on_device(shared.problem.train))
        build_metrics(model, as_fit_gives(self._sample))
        model.reset_metrics()
        self._groups = _groups(model)
        self._texts = [
            _lowered(model.train_step, _groups(model, stand_in), as_fit_gives(self._sample)),
            _lowered(functools.partial(self._evaluation, size), self._groups, self._sample),
        ]
        if not stand_in.has_updated:
            raise shared.never_applied()
        self._evaluators: dict[int, _Pass] = {}
        # On a CPU, XLA runs a convolution several times slower inside a loop.
        has_convolution = "stablehlo.convolution" in self._texts[0]
        self.has_slow_loop = has_convolution and jax.default_backend() == "cpu"

    def _hash_steps(self) -> str | None:
        return _hash(self._texts, self._groups[-1])

    def _hash_program(self, program: EpochProgram) -> str | None:
        groups = _groups(self.model, program.optimizer)

        def run(state: State, batch: Any) -> State:
            with _scope(groups, self.model.train_step(state, batch)[1]) as scope:
                self._after_steps(program)
            return _current(scope, groups)

        return _hash([_lowered(run, groups, as_fit_gives(self._sample))], groups[2])

    def load(self, values: list[Any]) -> None:
        put_values(self.variables, values)

    def _evaluation(self, size: int, state: State, data: Any) -> tuple[State, dict[str, Any]]:
        order = jnp.arange(len(jax.tree.leaves(data)[0]))
        state, losses = _one_pass(self.model.test_step, [*state], data, order, size, len(order))
        with _scope(self._groups, state):
            return state, after_pass(self.model, *losses)

    def evaluate(self, split: Split, batch_size: int) -> Row:
        if batch_size not in self._evaluators:
            self.model.reset_metrics()
            evaluation = functools.partial(self._evaluation, batch_size)
            self._evaluators[batch_size] = _Pass(evaluation, self._groups)
        return self._evaluators[batch_size](on_device(split))


def _lowered(step: Callable[..., Any], groups: State, batch: Any) -> str:
    """The program's text, with every constant that it reads."""
    state = tuple([v.value for v in group] for group in groups)
    # A new function, since JAX would reuse the trace of a method that it has seen.
    return jax.jit(functools.partial(step)).lower(state, batch).as_text()


def _hash(texts: list[str], variables: list[Any]) -> str | None:
    if any("callback" in text for text in texts):
        return None
    # Results are named after layers and metrics, which Keras numbers.
    plain = [re.sub(r'jax\.result_info = "[^"]*"', "", x) for x in texts]
    return digest(plain, hash_arrays(v.numpy() for v in variables))
