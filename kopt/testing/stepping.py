"""Properties of the step itself, checked without `fit`."""

import contextlib
import json
import math
import warnings
from typing import Any

import keras
import numpy as np
from keras import ops

from .. import backend
from ..model.roles import set_role
from . import harness
from .harness import START, STEPS, Subject, assert_same, distance, require, train, values, variables


def descent(make: Subject) -> None:
    """It goes downhill, and stays finite on zero gradients."""
    weights, optimizer = variables(), make()
    step = harness.stepper(optimizer, weights, "eager")
    for _ in range(3):
        step([ops.zeros(w.shape) for w in weights])
    require(math.isfinite(distance(values(weights), START)), "zero gradients gave NaN or inf")
    end = train(make(), steps=[0] * STEPS)
    slopes = map(ops.convert_to_numpy, harness.gradients(variables(), 0))
    change = sum(np.sum((end[k] - START[k]) * g) for k, g in zip(end, slopes, strict=True))
    require(change < 0, f"under a fixed batch, the weights moved uphill or not at all ({change:g})")


def configuration(make: Subject) -> None:
    """Its config survives JSON, NumPy numbers and ints work, and invalid values are refused."""
    optimizer = make(weight_decay=np.float32(0.1), learning_rate=1)
    config = keras.saving.serialize_keras_object(optimizer)
    copy = keras.saving.deserialize_keras_object(json.loads(json.dumps(config)))
    require(keras.saving.serialize_keras_object(copy) == config, "the config changed in JSON")
    require(copy.weight_decay == 0.1, f"weight_decay=0.1 came back as {copy.weight_decay}")
    invalid = [("learning_rate", -1.0), ("weight_decay", -1.0), ("clipnorm", -1.0)]
    invalid += [(name, math.nan) for name in ["learning_rate", *make().settings.numbers()]]
    for name, value in invalid:
        with contextlib.suppress(ValueError):
            setattr(copy, name, value)
            raise AssertionError(f"{name}={value} was accepted")


def compilation(make: Subject) -> None:
    """Eager = graph = XLA, and `update_step` = `apply`."""
    expected = train(make())
    if backend.name == "tensorflow":
        assert_same("in a graph", train(make(), mode="graph"), expected)
    assert_same("under XLA", train(make(), mode="xla"), expected)

    optimizer, weights = make(), variables()[:1]
    optimizer.build(weights)

    def update(gradient: Any) -> None:
        optimizer.update_step(gradient, weights[0], optimizer.learning_rate)
        optimizer.iterations.assign_add(1)

    if backend.name == "tensorflow":
        update = harness.native().function(update, jit_compile=True, autograph=False)
    for number in range(STEPS):
        update(*harness.gradients(weights, number))
    assert_same("update_step", values(weights), train(make(), variables()[:1], finalize=False))


def independence(make: Subject) -> None:
    """A variable without a gradient doesn't change, and doesn't affect the others."""
    weights, optimizer = variables(), make(weight_decay=0.1)
    step = harness.stepper(optimizer, weights, "eager")
    idle = list(START).index("bias_1")
    with warnings.catch_warnings(action="ignore"):
        for number in range(STEPS):
            grads = harness.gradients(weights, number)
            step([None if i == idle else g for i, g in enumerate(grads)])
    others = [w for w in variables() if w.name != "bias_1"]
    expected = train(make(weight_decay=0.1), others, finalize=False)
    assert_same("beside a missing gradient", values(weights), expected)
    assert_same("without a gradient", values(weights), {"bias_1": START["bias_1"]}, exactly=True)
    if not optimizer.state.engine.memory.shared:
        alone = train(make(weight_decay=0.1), variables(count=1), finalize=False)
        assert_same("alone", values(weights), alone)


def stacking(make: Subject) -> None:
    """Matrices of one shape in a stack = each by itself, also if one misses some gradients."""

    def run(is_stacked: bool) -> harness.Weights:
        names = ("matrix", "embeddings")
        weights = [keras.Variable(START[name], name=name) for name in names]
        for w in weights:
            set_role(w, "hidden")
        # Variables in different groups share no stack.
        optimizer = make(groups=[] if is_stacked else [{"patterns": ["matrix"]}])
        step = harness.stepper(optimizer, weights, "eager")
        with warnings.catch_warnings(action="ignore"):
            for number in range(STEPS):
                first, second = harness.gradients(weights, number)
                step([None if number == 3 else first, 8 * second])
        return values(weights)

    harness.needs(make().stackable, "its rule isn't `stackable`")
    assert_same("in a stack", run(is_stacked=True), run(is_stacked=False))


def sparse_gradients(make: Subject) -> None:
    """Sparse = dense, with repeated indices, clipping, weight decay and XLA."""
    harness.needs(backend.name == "tensorflow", "only TensorFlow has sparse gradients")
    tf = harness.native()

    def run(mode: str, is_sparse: bool, **settings: Any) -> harness.Weights:
        weights = [w for w in variables() if w.name in ("embeddings", "bias_0")]
        step = harness.stepper(make(**settings), weights, mode)
        for number in range(STEPS if mode != "eager" or not settings else 3):
            indices = tf.constant([0, 2, 0, 1, 0, 2]) + number % 2
            rows = tf.constant(harness.sixty_fourths(number, 6, 4))
            gradient = tf.IndexedSlices(rows, indices, tf.constant([4, 4]))
            step([gradient if is_sparse else tf.convert_to_tensor(gradient), rows[0]])
        return values(weights)

    assert_same("under XLA", run("xla", True), run("eager", False))
    for case in ({"clipnorm": 1}, {"clipvalue": 0.5}, {"global_clipnorm": 1, "weight_decay": 0.1}):
        assert_same(f"with {case}", run("eager", True, **case), run("eager", False, **case))


def narrow_weights(make: Subject) -> None:
    """16-bit weights are the rounded float32 weights, so small steps add up."""
    weights, optimizer = variables("bfloat16")[:3] + variables("float16")[3:], make()
    actual, expected = train(optimizer, weights, "fused", curvature=0), train(make(), curvature=0)
    for w in weights:
        half_step = 2.0 ** {"bfloat16": -8, "float16": -11}[w.dtype]
        allowed = half_step * np.abs(expected[w.name]) + 1e-3 * distance(expected, START) + 1e-6
        require(
            np.all(np.abs(actual[w.name] - expected[w.name]) <= allowed),
            f"`{w.name}` in {w.dtype} is not the rounded float32 result",
        )
    narrow = [v.path for v in optimizer.variables if v.dtype in ("float16", "bfloat16")]
    require(not narrow, f"state is narrower than float32: {narrow}")


def float64_weights(make: Subject) -> None:
    """float64 stays float64: a change of rate that float32 can't hold has a proportional effect."""
    with harness.float64_allowed() as allowed:
        harness.needs(allowed, "on this backend, this version of Keras has no float64")
        optimizers = (make(learning_rate=make.rate * (1 + x)) for x in (0, 1e-9, 2e-9))
        base, near, far = (train(x, variables("float64"), steps=range(4)) for x in optimizers)
    small, large = distance(near, base), distance(far, base)
    require(
        small > 0 and abs(large / small - 2) < 0.1,
        f"rates 1e-9 and 2e-9 apart moved the weights by {small:.3g} and {large:.3g}",
    )
    assert_same("against float32", base, train(make(), steps=range(4)))


def weight_decay(make: Subject) -> None:
    """Decay acts, except where an exclusion or a group spares it, and a wrong name is an error."""
    plain = train(make(weight_decay=None), steps=range(3))
    decayed = train(make(weight_decay=1.0, exclude_from_weight_decay=["bias"]), steps=range(3))
    require(np.any(decayed["matrix"] != plain["matrix"]), "weight_decay=1 changed nothing")
    spared = train(make(weight_decay=1.0, exclude_from_weight_decay=list(START)), steps=range(3))
    assert_same("with everything excluded", spared, plain)
    decays = dict.fromkeys(make.decays(), 1.0)
    groups = [{"role": role, "weight_decay": 0} for role in ("vector", "embedding", "hidden")]
    assert_same(
        "with every role spared", train(make(**decays, groups=groups), steps=range(3)), plain
    )
    with contextlib.suppress(ValueError):
        make(exclude_from_weight_decay=["no_such_layer"]).build(variables())
        raise AssertionError("an exclusion that matches nothing was accepted")


def changed_hyperparameters(make: Subject) -> None:
    """A hyperparameter that is set after compiling acts as if the constructor had been given it."""
    optimizer, weights = make(), variables()
    optimizer.build(weights)
    step = harness.stepper(optimizer, weights, "graph")
    step(harness.gradients(weights, 0))
    optimizer.reset()
    harness.load(weights, START)

    changes = {"learning_rate": make.rate / 2, "weight_decay": 0.5}
    for name, value in optimizer.settings.values.items():
        if optimizer.settings.fields[name].is_number and value and 0 < value < 1:
            changes[name] = value * 0.75
    for name, value in changes.items():
        setattr(optimizer, name, value)
    for number in range(STEPS):
        step(harness.gradients(weights, number))
    expected = train(make(**changes), finalize=False)
    assert_same(f"after setting {sorted(changes)}", values(weights), expected)


def outside_weights(make: Subject) -> None:
    """Weights that are set in mid-training are not undone, by state or by a master copy."""
    optimizer = make(learning_rate=make.rate / 100)
    weights = variables()[:3] + variables("bfloat16")[3:]
    train(optimizer, weights, steps=[0] * 3, curvature=0, finalize=False)
    # Uphill, so that no rule takes the jump for progress.
    slope = harness.split(harness.EXAMPLES[: harness.BATCH].mean(0))
    moved = {name: x + 2 * np.sign(slope[name]) for name, x in START.items()}
    harness.load(weights, moved)
    gap = distance(train(optimizer, weights, steps=[0] * 8, curvature=0), moved)
    require(gap < 0.3, f"weights that were moved by 2 ended {gap:.3g} from where they were put")


def constraints(make: Subject) -> None:
    """A constraint holds after every step and in every average, and a minimum on it is kept."""
    weights, optimizer = variables(), make(use_ema=True)
    for w in weights:
        w.constraint = keras.constraints.NonNeg()
    for finalize in (False, True):
        end = train(optimizer, weights, steps=range(3), finalize=finalize)
        require(all(np.all(x >= 0) for x in end.values()), "`NonNeg` weights went below 0")

    weights, optimizer = variables()[1:5], make()
    unit, *bounded = weights
    unit.constraint = keras.constraints.UnitNorm()
    for w in bounded[:2]:
        w.constraint = keras.constraints.NonNeg()
        w.assign(ops.zeros(w.shape))
    step = harness.stepper(optimizer, weights, "fused")
    for number in range(STEPS):
        step([*harness.gradients([unit], number), *(ops.ones(w.shape) for w in bounded)])
    optimizer.swap_weights(averaged=True)
    left = max(x.max() for x in values(bounded[:2]).values())
    require(left == 0, f"weights that were pushed against 0 moved away from it, to {left:.3g}")
    lengths = np.linalg.norm(values([unit])[unit.name], axis=0)
    require(np.allclose(lengths, 1, atol=1e-5), f"`UnitNorm` weights have the norms {lengths}")


def gradient_tape(make: Subject) -> None:
    """A custom loop on plain `tf.Variable`s = Keras variables."""
    harness.needs(backend.name == "tensorflow", "only TensorFlow has a `GradientTape`")
    tf, optimizer = harness.native(), make()
    weights = [tf.Variable(x, name=name) for name, x in START.items()]

    @tf.function(autograph=False)
    def step(batch: harness.Weights) -> None:
        with tf.GradientTape() as tape:
            terms = zip(weights, (batch[name] for name in START), strict=True)
            loss = sum(tf.reduce_sum(w * (x + w / 4)) for w, x in terms)
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    for batch in harness.EXAMPLES.reshape(STEPS, harness.BATCH, -1):
        step(harness.split(batch.mean(0)))
    assert_same("with a tape", values(weights), train(make(), finalize=False))
