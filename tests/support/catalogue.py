"""Every optimizer, for tests that run over all of them."""

import keras
import pytest

import kopt

NAMES = [
    x
    for x in kopt.__all__
    if getattr(getattr(kopt, x), "__module__", "").startswith("kopt.algorithms")
]
BACKEND = keras.backend.backend()
packing = pytest.mark.skipif(BACKEND == "torch", reason="nothing is packed")
tensorflow_only = pytest.mark.skipif(BACKEND != "tensorflow", reason="a TensorFlow feature")


def make(name, **settings):
    # From its default d₀, Prodigy would hardly move in a dozen steps.
    return getattr(kopt, name)(**({"d0": 0.01} if name == "Prodigy" else {}) | settings)
