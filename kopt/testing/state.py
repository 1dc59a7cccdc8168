"""Properties of an optimizer's state: counting, resetting, and extreme gradients."""

import contextlib
import warnings

import keras
import numpy as np
from keras import ops

from . import harness
from .harness import STEPS, Subject, assert_same, require, train, values, variables


def late_gradients(make: Subject) -> None:
    """A variable counts its own updates, so one whose first gradient is late starts as if new."""
    weights, optimizer = variables(), make()
    step, early = harness.stepper(optimizer, weights, "eager"), "bias_0"
    with warnings.catch_warnings(action="ignore"):
        for _ in range(7):
            step([ops.zeros(w.shape) if w.name == early else None for w in weights])
        for number in range(STEPS):
            pairs = zip(weights, harness.gradients(weights, number), strict=True)
            step([None if w.name == early else g for w, g in pairs])
    others = [w for w in variables() if w.name != early]
    assert_same("after a late start", values(weights), train(make(), others, finalize=False))


def resetting(make: Subject) -> None:
    """After `reset`, it trains as if new."""
    settings = {"use_ema": True, "learning_rate": make.schedule()}
    weights, optimizer = variables(), make(**settings)
    train(optimizer, weights, steps=range(4))
    optimizer.reset()
    harness.load(weights, harness.START)
    assert_same("after `reset`", train(optimizer, weights), train(make(**settings)))


def settings_are_not_state(make: Subject) -> None:
    """Copied variables bring no settings with them, and a setting can't be a variable."""
    weights, optimizer = variables(), make(weight_decay=0.1, clipvalue=0.5)
    other = make(weight_decay=2.0, clipvalue=0.01)
    optimizer.build(weights)
    other.build(weights)
    for ours, theirs in zip(optimizer.variables, other.variables, strict=True):
        ours.assign(theirs)
    expected = train(make(weight_decay=0.1, clipvalue=0.5), steps=range(3))
    assert_same("with another's variables", train(optimizer, weights, steps=range(3)), expected)
    for name in ("learning_rate", "weight_decay"):
        with contextlib.suppress(ValueError):
            setattr(optimizer, name, keras.Variable(0.1))
            raise AssertionError(f"a variable was accepted as `{name}`")


def extreme_gradients(make: Subject) -> None:
    """Huge, tiny and zero gradients leave it finite, clipping is exact, and complex is refused."""
    pattern = harness.sixty_fourths(2, 128, 128)
    pattern[0], pattern[:, 0] = 0, 0

    def after(scale: float, **settings: float) -> harness.Weights:
        w = keras.Variable(np.ones_like(pattern), name="matrix")
        step = harness.stepper(make(**settings), [w], "fused")
        for _ in range(2):
            step([ops.convert_to_tensor(pattern * np.float32(scale))])
        return values([w])

    for scale in (1e-25, 2e4, 1e15):
        require(
            np.isfinite(after(scale)["matrix"]).all(), f"gradients near {scale:g} gave NaN or inf"
        )
    weights, optimizer = variables()[:3], make()
    step = harness.stepper(optimizer, weights, "fused")
    for number in range(STEPS):
        grads = [np.ones(w.shape, "float32") for w in weights]
        for g in grads[:2] if number in (0, 6) else ():
            g.flat[0] = 1e30 if number else 1e20
        step([*map(ops.convert_to_tensor, grads)])
    # Infinite state would hold its weight still for good.
    for v in (*weights, *optimizer.variables):
        is_finite = v.name == "hyperparameters" or ops.all(ops.isfinite(v))
        require(is_finite, f"one gradient of 1e20 or 1e30 left NaN or inf in {v.name}")
    # A power of two, which changes no digit.
    gap = harness.distance(after(2.0**80, clipnorm=1), after(1, clipnorm=1))
    require(gap < 1e-6, f"clipping a gradient near 1e24 was off by {gap:.3g}")
    with contextlib.suppress(ValueError):
        make().build([keras.Variable(np.array(1 + 2j), dtype="complex64")])
        raise AssertionError("a complex weight was accepted")
