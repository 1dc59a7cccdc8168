"""A small problem whose gradients depend on the weights, for comparing with references."""

from pathlib import Path

import numpy as np

STEPS = 60
SHAPES = ((5, 5), (5,))
RECORDED = Path(__file__).with_name("recorded.npz")


def start(shapes=SHAPES):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype("float32").astype("float64") for shape in shapes]


def gradients(weights, t):
    """A quadratic bowl, with noise that keeps the gradient of a matrix at full rank."""
    rng = np.random.default_rng(t)
    return [
        np.linspace(0.2, 1, w.size).reshape(w.shape) * (w - 0.3) + rng.normal(0, 0.5, w.shape)
        for w in (np.asarray(w, "float64") for w in weights)
    ]


def follow(step, shapes=SHAPES, steps=STEPS):
    """All weights after each call of `step(gradients, weights, t) -> weights`."""
    weights, path = start(shapes), []
    for t in range(1, steps + 1):
        weights = step(gradients(weights, t), weights, t)
        path.append(np.concatenate([np.ravel(w) for w in weights]))
    return np.array(path, "float64")


def follow_keras(optimizer, mode="fused", dtype="float32", shapes=SHAPES, steps=STEPS):
    import keras

    from kopt.testing.harness import stepper

    if hasattr(optimizer, "matmul_dtype"):
        optimizer.matmul_dtype = "float32"  # On a GPU too.
    variables = [keras.Variable(w.astype(dtype), dtype=dtype) for w in start(shapes)]
    apply = stepper(optimizer, variables, mode)

    def step(grads, _, t):
        apply([keras.ops.convert_to_tensor(g.astype(dtype), dtype) for g in grads])
        return [keras.ops.convert_to_numpy(v) for v in variables]

    return follow(step, shapes, steps)


def assert_follows(actual, expected, tolerance=1e-5):
    assert np.abs(expected[-1] - expected[0]).max() > 100 * tolerance, "too short a path to tell"
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
