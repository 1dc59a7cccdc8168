"""The contract holds for every optimizer, and catches those that are broken."""

import re
import warnings

import keras
import pytest
from support import broken
from support.catalogue import BACKEND, NAMES, make, packing, tensorflow_only

import kopt
from kopt.testing import PROPERTIES, ContractError, SkipWarning, check_optimizer

ELSEWHERE = {"fresh_process", "replicas", "devices", "backends"}

# Compiling it all takes too long for each change, so `make test-rest` runs what is marked `slow`.
# `make test` checks what the rule decides on every optimizer, and what the base class decides on
# one optimizer for each kind of state, or on the last of those alone if it takes a `fit`.
OF_THE_RULE = {"descent", "configuration", "compilation"}
KINDS = ["Adam", "Muon", "Prodigy", "ScheduleFreeAdamW"]


def is_quick(name, holds):
    needs_fit = hasattr(kopt.testing.fitting, holds)
    return holds in OF_THE_RULE or name in (KINDS[-1:] if needs_fit else KINDS)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def check(*optimizers, only):
    with warnings.catch_warnings(action="ignore", category=SkipWarning):
        for reason in check_optimizer(*optimizers, only=[only]).values():
            pytest.skip(reason)


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        (name, holds) if is_quick(name, holds) else slow(name, holds)
        for name in NAMES
        for holds in PROPERTIES
        if holds not in ELSEWHERE
    ],
)
def test_property(name, holds):
    check(make(name), only=holds)


@pytest.mark.slow
@pytest.mark.parametrize("holds", ["replicas", "fresh_process", "devices"])
def test_in_another_process(holds):
    check(*map(make, NAMES), only=holds)


@pytest.mark.slow
@tensorflow_only
def test_all_backends_agree():
    check(*map(make, NAMES), only="backends")


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: kopt.Adam(lazy=True, amsgrad=True),
        lambda: kopt.RMSprop(centered=True, momentum=0.9, lazy=True, cautious=True),
        lambda: kopt.Lookahead(kopt.Prodigy(d0=0.01, cautious=True), sync_period=3),
    ],
)
@pytest.mark.parametrize(
    "holds", ["independence", "sparse_gradients", "outside_weights", "accumulation"]
)
def test_contract_with_options(optimizer, holds):
    check(optimizer, only=holds)


compiling = pytest.mark.skipif(BACKEND == "torch", reason="nothing is traced")
FAULTS = [
    pytest.param(broken.Ascends, "descent"),
    pytest.param(broken.DividesByZero, "descent"),
    pytest.param(broken.DropsASetting, "configuration"),
    pytest.param(broken.CountsInPython, "compilation", marks=compiling),
    pytest.param(broken.IsNotElementwise, "independence", marks=packing),
    pytest.param(broken.MeasuresItsWholeStack, "stacking"),
    pytest.param(broken.DoesNotRest, "sparse_gradients", marks=tensorflow_only),
    pytest.param(broken.HasNarrowState, "narrow_weights"),
    pytest.param(broken.RoundsToFloat32, "float64_weights", marks=tensorflow_only),
    pytest.param(broken.ForgetsWeightDecay, "weight_decay"),
    pytest.param(broken.ReadsSelf, "changed_hyperparameters", marks=compiling),
    pytest.param(broken.KeepsItsOwnWeights, "outside_weights"),
    pytest.param(broken.StepsAfterConstraining, "constraints"),
    pytest.param(broken.SkipsPlainVariables, "gradient_tape", marks=tensorflow_only),
    pytest.param(broken.CountsForAllVariables, "late_gradients"),
    pytest.param(broken.ResetsOnlyItsCount, "resetting"),
    pytest.param(broken.KeepsASettingAsState, "settings_are_not_state"),
    pytest.param(broken.CubesItsGradient, "extreme_gradients"),
    pytest.param(broken.HasOneRate, "groups"),
    pytest.param(broken.SubtractsLargeSums, "small_state"),
    pytest.param(broken.HidesBadGradients, "skipping"),
    pytest.param(broken.NeverStartsAnew, "fitted_schedule"),
    pytest.param(broken.LeavesStateBehind, "devices", marks=[tensorflow_only, pytest.mark.slow]),
    pytest.param(broken.SchedulesByBatch, "accumulation"),
    pytest.param(broken.UnscalesInAnyWrapper, "mixed_precision"),
    pytest.param(broken.HidesItsAverage, "keras_callbacks"),
    pytest.param(broken.UnscalesInAnyWrapper, "multi_optimizer"),
    pytest.param(broken.NeverSwaps, "batch_by_batch"),
    pytest.param(broken.ForgetsItsState, "other_frozen_weights"),
    pytest.param(broken.ForgetsItsState, "resuming"),
    pytest.param(broken.ConstrainsOneCopy, "constraints"),
    pytest.param(broken.SquaresAnyGradient, "extreme_gradients"),
    pytest.param(broken.HidesItsSquares, "small_state"),
    slow(broken.SeedsFromItsProcess, "fresh_process"),
    slow(broken.AveragesReplicasAgain, "replicas"),
    pytest.param(broken.KnowsItsBackend, "backends", marks=[tensorflow_only, pytest.mark.slow]),
]


def test_every_property_has_a_fault_to_catch():
    assert {fault.values[1] for fault in FAULTS} == PROPERTIES.keys()


@pytest.mark.parametrize(("kind", "name"), FAULTS)
def test_a_fault_is_caught_and_named(kind, name):
    with pytest.raises(ContractError, match=f"{kind.__name__} breaks `{name}`") as caught:
        check_optimizer(kind, only=[name, "configuration"])
    assert caught.value.broken == {name}
    assert isinstance(caught.value.__cause__, AssertionError)
    assert not re.search(r"process failed|(?<!Assertion)Error: ", str(caught.value))


def test_what_does_not_apply_is_reported_with_its_reason(monkeypatch):
    monkeypatch.setattr(kopt.backend, "name", "another")
    with pytest.warns(SkipWarning, match="Skipped `gradient_tape`: only TensorFlow has"):
        skipped = check_optimizer(kopt.SGD, only=["configuration", "gradient_tape"])
    assert list(skipped) == ["gradient_tape"]


def test_wrong_arguments_are_refused():
    with pytest.raises(ValueError, match="Unknown properties"):
        check_optimizer(kopt.SGD, skip=["sparse"])
    with pytest.raises(TypeError, match=r"kopt\.Optimizer"):
        check_optimizer(keras.optimizers.SGD)
