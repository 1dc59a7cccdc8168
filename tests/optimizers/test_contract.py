"""The contract holds for every optimizer, and catches those that are broken."""

import keras
import pytest
from keras import ops
from support.catalogue import BACKEND, NAMES, make, tensorflow_only

import kopt
from kopt.rules import State, zeros
from kopt.testing import ContractError, check_optimizer

ELSEWHERE = {"fresh_process", "replicas", "backends"}

# Compiling it all takes too long for each change, so `make contract` runs what is marked `slow`.
# `make test` keeps all that depends on the rule for every optimizer, and checks what only the base
# class decides on one optimizer for each kind of state. PyTorch compiles nothing, and runs it all.
OF_THE_RULE = {
    "descent",
    "configuration",
    "compilation",
    "narrow_weights",
    "changed_hyperparameters",
}
if BACKEND == "tensorflow":
    OF_THE_RULE |= {"independence", "sparse_gradients", "float64_weights", "weight_decay"}
    OF_THE_RULE |= {"outside_weights", "constraints"}
KINDS = NAMES if BACKEND == "torch" else ["Adam", "Muon", "Prodigy", "ScheduleFreeAdamW"]
OTHERS = [name for name in NAMES if name not in KINDS]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("name", NAMES)
def test_what_depends_on_the_rule(name):
    check_optimizer(make(name), only=OF_THE_RULE)


@pytest.mark.parametrize("name", [*KINDS, *map(slow, OTHERS)])
def test_what_the_base_class_decides(name):
    check_optimizer(make(name), skip=OF_THE_RULE | ELSEWHERE)


@pytest.mark.parametrize("names", [KINDS, *map(slow, filter(None, (OTHERS[::2], OTHERS[1::2])))])
@pytest.mark.parametrize("name", ["fresh_process", "replicas"])
def test_in_another_process(name, names):
    check_optimizer(*map(make, names), only=[name])


@tensorflow_only
def test_all_backends_agree():
    check_optimizer(*map(make, NAMES), only=["backends"])


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: kopt.Adam(lazy=True, amsgrad=True),
        lambda: kopt.RMSprop(centered=True, momentum=0.9, lazy=True, cautious=True),
        lambda: kopt.Lookahead(kopt.Prodigy(d0=0.01, cautious=True), sync_period=3),
    ],
)
def test_contract_with_options(optimizer):
    check_optimizer(
        optimizer, only=["independence", "sparse_gradients", "outside_weights", "accumulation"]
    )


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
    elementwise = True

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
        source = self.rate_source
        return source if isinstance(source, keras.Variable) else source(self.call_counter)


class KnowsItsBackend(kopt.Optimizer):
    def rule(self, g, w, state, h):
        return h.learning_rate * g * len(keras.backend.backend()), state


compiling = pytest.mark.skipif(BACKEND == "torch", reason="nothing is traced")


@pytest.mark.parametrize(
    ("broken", "name"),
    [
        (Ascends, "descent"),
        (DividesByZero, "descent"),
        pytest.param(CountsInPython, "compilation", marks=compiling),
        pytest.param(ReadsSelf, "changed_hyperparameters", marks=compiling),
        pytest.param(RoundsToFloat32, "float64_weights", marks=tensorflow_only),
        (KeepsItsOwnWeights, "outside_weights"),
        (HasNarrowState, "narrow_weights"),
        (ForgetsWeightDecay, "weight_decay"),
        pytest.param(IsNotElementwise, "independence", marks=tensorflow_only),
        pytest.param(DoesNotRest, "sparse_gradients", marks=tensorflow_only),
        (ForgetsItsState, "resuming"),
        (SchedulesByBatch, "accumulation"),
        pytest.param(KnowsItsBackend, "backends", marks=tensorflow_only),
    ],
)
def test_a_fault_is_caught_and_named(broken, name):
    with pytest.raises(ContractError, match=f"{broken.__name__} breaks `{name}`") as caught:
        check_optimizer(broken, only=[name, "configuration"])
    assert caught.value.broken == {name}
    assert isinstance(caught.value.__cause__, AssertionError)
    assert "process failed" not in str(caught.value)


def test_wrong_arguments_are_refused():
    with pytest.raises(ValueError, match="Unknown properties"):
        check_optimizer(kopt.SGD, skip=["sparse"])
    with pytest.raises(TypeError, match=r"kopt\.Optimizer"):
        check_optimizer(keras.optimizers.SGD)
