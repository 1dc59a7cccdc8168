"""Properties of what fine-tuning needs: groups, small state and skipped steps."""

import keras
import numpy as np
from keras import ops

from . import harness
from .harness import STEPS, Subject, assert_same, require, train, values, variables


def groups(make: Subject) -> None:
    """With groups = separate optimizers. A group whose rate is 0 doesn't change."""
    fields = make().settings.fields
    own = {
        name: value * 0.75
        for name, value in make().settings.values.items()
        if fields[name].is_number and not fields[name].shared and value and 0 < value < 1
    }
    own |= dict.fromkeys(make.decays(), 0.3) | {"clipnorm": 1.0}
    optimizer, weights = make(), variables()
    optimizer.build(weights)
    # If all variables share state, a group affects the others unless its rate is 0.
    scale = 0.0 if optimizer.state.engine.memory.shared else 0.5
    given = [
        {"patterns": ["bias", "matrix"], **own, "rate_scale": 7.0},
        {"patterns": ["bias", "matrix"], "rate_scale": scale},
    ]
    inside = [w for w in variables() if "bias" in w.name or w.name == "matrix"]
    outside = [w for w in variables() if w.name not in values(inside)]
    expected = (
        train(make(**own, learning_rate=make.rate * scale), inside) if scale else values(inside)
    )
    expected |= train(make(), outside)
    assert_same("with groups", train(make(groups=given), mode="fused"), expected)


def small_state(make: Subject) -> None:
    """State in bfloat16 or int8 keeps near float32's, even beside an outlier, and saves exactly."""
    start, slope = (harness.sixty_fourths(seed, 128, 32) for seed in (3, 4))

    def run(optimizer: keras.optimizers.Optimizer, mode: str) -> np.ndarray:
        w = keras.Variable(start, name="matrix")
        step = harness.stepper(optimizer, [w], mode)
        for number in range(STEPS):
            step([ops.convert_to_tensor(slope + harness.sixty_fourths(number, 128, 32) / 2)])
        return values([w])["matrix"] - start

    expected = run(make(), "eager")
    for dtype, mode, allowed in (("bfloat16", "eager", 0.03), ("int8", "fused", 0.2)):
        optimizer, copy, store = (
            make(state_dtype=dtype),
            make(state_dtype=dtype),
            dict[str, np.ndarray](),
        )
        gap = np.linalg.norm(run(optimizer, mode) - expected) / np.linalg.norm(expected)
        require(gap < allowed, f"in {dtype}, it is off by {gap:.3g} of the way that it moved")
        optimizer.save_own_variables(store)
        copy.build([keras.Variable(start, name="matrix")])
        copy.load_own_variables(store)
        for ours, theirs in zip(optimizer.variables, copy.variables, strict=True):
            is_same = np.array_equal(*map(ops.convert_to_numpy, (ours, theirs)))
            require(is_same, f"in {dtype}, saving changed {ours.name}")

    def beside_an_outlier(optimizer: keras.optimizers.Optimizer) -> np.ndarray:
        w = keras.Variable(np.zeros_like(start), name="embeddings")
        step, g = harness.stepper(optimizer, [w], "fused"), np.full_like(start, 1e-3)
        g[0, 0] = 1e4
        for _ in range(STEPS):
            step([ops.convert_to_tensor(g)])
        return np.abs(values([w])["embeddings"][0, 1:]).mean()

    rule = make().as_rule()
    if rule.elementwise and rule.plan([keras.Variable(start, name="embeddings")]) == [None]:
        found, expected = (beside_an_outlier(make(state_dtype=x)) for x in ("int8", "float32"))
        require(
            abs(found - expected) <= 0.3 * expected,
            f"in int8, an outlier's neighbours moved by {found:.3g}, not {expected:.3g}. Name the "
            "state that averages squares in `squared_state`",
        )


def skipping(make: Subject) -> None:
    """With `skip_nonfinite`, a bad gradient is counted, and changes nothing else."""
    settings = {"use_ema": True, "learning_rate": make.schedule(), "weight_decay": 0.1}
    weights, optimizer = variables(), make(skip_nonfinite=True, **settings)
    step = harness.stepper(optimizer, weights, "fused")
    for number in range(STEPS):
        grads = harness.gradients(weights, number)
        if number in (0, 5):
            step([grads[0], grads[1] * (np.inf if number else np.nan), *grads[2:]])
        step(grads)
    found = train(optimizer, weights, steps=[])
    assert_same("after two bad gradients", found, train(make(**settings)))
    require(optimizer.skipped_steps == 2, f"it counted {optimizer.skipped_steps} of 2 skips")
