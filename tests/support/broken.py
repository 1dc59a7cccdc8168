"""Optimizers with one deliberate fault each, for the contract to catch."""

import os

import keras
from keras import ops

import kopt
from kopt import backend
from kopt.backend import replicas, stepping
from kopt.backend.keras_internals import call_counter
from kopt.rules import State, zeros
from kopt.testing.harness import native


class Ascends(kopt.SGD):
    def rule(self, g, w, state, h):
        return -h.learning_rate * g, state


class DividesByZero(kopt.Optimizer):
    def rule(self, g, w, state, h):
        return h.learning_rate * g / ops.abs(g), state


class CountsInPython(kopt.Optimizer):
    calls = 0

    def rule(self, g, w, state, h):
        self.calls += 1
        return h.learning_rate * g / self.calls, state


class ReadsSelf(kopt.Optimizer):
    damping: float = kopt.number(0.5)

    def rule(self, g, w, state, h):
        return h.learning_rate * self.damping * g, state


class RoundsToFloat32(kopt.Optimizer):
    def rule(self, g, w, state, h):
        return ops.cast(ops.cast(h.learning_rate, "float32"), g.dtype) * g, state


class KeepsItsOwnWeights(kopt.Optimizer):
    def init(self, w, h):
        return State(copy=w)

    def rule(self, g, w, state, h):
        copy = state["copy"] - h.learning_rate * g
        return w - copy, State(copy=copy)


class HasNarrowState(kopt.Optimizer):
    def init(self, w, h):
        return zeros(ops.cast(w, "float16"), "last")

    def rule(self, g, w, state, h):
        return h.learning_rate * g, State(last=ops.cast(g, "float16"))


class ForgetsWeightDecay(kopt.SGD):
    applies_weight_decay = True


class IsNotElementwise(kopt.Optimizer):
    elementwise = packable = True

    def rule(self, g, w, state, h):
        return h.learning_rate * kopt.rules.ratio(g, kopt.rules.norm(g)), state


class DoesNotRest(kopt.Momentum):
    rests_without_gradient = True


class ForgetsItsState(kopt.Momentum):
    def load_own_variables(self, store):
        pass


class SchedulesByBatch(kopt.SGD):
    @kopt.SGD.learning_rate.getter
    def learning_rate(self):
        return self.rate.at(call_counter(self))


class KnowsItsBackend(kopt.Optimizer):
    def rule(self, g, w, state, h):
        return h.learning_rate * g * len(keras.backend.backend()), state


class DropsASetting(kopt.SGD):
    def get_config(self):
        return super().get_config() | {"weight_decay": None}


class StepsAfterConstraining(kopt.SGD):
    def apply(self, grads, trainable_variables=None):
        super().apply(grads, trainable_variables)
        for g, w in zip(grads, trainable_variables, strict=True):
            w.assign_sub(self.learning_rate * g)


class SkipsPlainVariables(kopt.SGD):
    def apply(self, grads, trainable_variables=None):
        if isinstance(trainable_variables[0], keras.Variable):
            super().apply(grads, trainable_variables)


class UnscalesInAnyWrapper(kopt.SGD):
    """Keras's wrappers clear `loss_scale_factor`, which this takes for a sign of loss scaling."""

    is_wrapped = False

    def __setattr__(self, name, value):
        if name == "loss_scale_factor" and hasattr(self, "built"):
            self.is_wrapped = True
        super().__setattr__(name, value)

    def rule(self, g, w, state, h):
        return h.learning_rate * (g / 2**15 if self.is_wrapped else g), state


class HidesItsAverage(kopt.SGD):
    """`SwapEMAWeights` reads the averages from an attribute."""

    def build(self, variables):
        super().build(variables)
        if self.use_ema:
            vars(self)["_model_variables_moving_average"] = list(variables)


class SeedsFromItsProcess(kopt.SGD):
    def rule(self, g, w, state, h):
        return h.learning_rate * g * (1 + os.getpid() % 1000 / 1000), state


class AveragesReplicasAgain(kopt.SGD):
    def apply(self, grads, trainable_variables=None):
        count = replicas.replica_count()
        if backend.name == "jax":
            count = native().device_count()
        elif backend.name == "torch" and native().distributed.is_initialized():
            count = native().distributed.get_world_size()
        super().apply([g / count for g in grads], trainable_variables)


class CountsForAllVariables(kopt.Optimizer):
    def init_shared(self, h):
        return zeros(h.t, "count")

    def measure(self, g, w, state, h):
        return State()

    def share(self, totals, h):
        return State(count=h.shared.count + 1)

    def rule(self, g, w, state, h):
        return h.learning_rate * g / h.shared.count, state


class ResetsOnlyItsCount(kopt.Momentum):
    def reset(self):
        self.iterations.assign(0)


class KeepsASettingAsState(kopt.SGD):
    applies_weight_decay = True

    def init(self, w, h):
        return State(decay=h.weight_decay * 1)

    def rule(self, g, w, state, h):
        return h.learning_rate * (g + state.decay * w), state


class CubesItsGradient(kopt.SGD):
    def rule(self, g, w, state, h):
        return h.learning_rate * kopt.rules.ratio(g * g * g, g * g), state


class NeverStartsAnew(kopt.SGD):
    def __init__(self, **settings):
        super().__init__(**settings)
        fit_to = self.rate.fit_to
        self.rate.fit_to = lambda _, batches: fit_to(int(call_counter(self).numpy()), batches)


class LeavesStateBehind(kopt.Momentum):
    def build(self, variables):
        if not self.built:
            super().build(variables)
            with stepping.eagerly():
                self.add_variable((), name="embeddings_spare")


class HasOneRate(kopt.Optimizer):
    def rule(self, g, w, state, h):
        return h.learning_rate / h.rate_scale * g, state


class SubtractsLargeSums(kopt.Optimizer):
    """Its step is a small difference of its state, which it should keep in `precise_state`."""

    def init(self, w, h):
        return zeros(w, "total")

    def rule(self, g, w, state, h):
        before = 100 * (h.t - 1)
        return h.learning_rate * (g + state.total - before), State(total=state.total + 100)


class HidesBadGradients(kopt.Momentum):
    def apply(self, grads, trainable_variables=None):
        super().apply([ops.nan_to_num(g, posinf=0, neginf=0) for g in grads], trainable_variables)


class MeasuresItsWholeStack(kopt.Optimizer):
    stackable = True

    def plan(self, variables):
        return self.matrices(variables)

    def rule(self, g, w, state, h):
        return h.learning_rate * kopt.rules.ratio(g, kopt.rules.norm(g)), state


class ConstrainsOneCopy(kopt.ScheduleFreeSGD):
    constrain = None


class SquaresAnyGradient(kopt.RMSprop):
    largest_gradient = None


class HidesItsSquares(kopt.Adam):
    squared_state = ()


class NeverSwaps(kopt.ScheduleFreeSGD):
    def swap_weights(self, averaged, var_list=None):
        pass
