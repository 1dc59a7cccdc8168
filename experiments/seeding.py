"""Using the global random generators without disturbing the user's program."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np


@contextlib.contextmanager
def untouched_random_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def private_layer_seeds(seed: int) -> Iterator[None]:
    """Keras seeds each new layer from `random.randint`, whose generator all threads share.

    A Dask worker's own threads draw from it too, which would change a seed's weights by chance.
    Keras has no way to give a model another generator, so the function is swapped for a moment.
    """
    shared, random.randint = random.randint, random.Random(seed).randint
    try:
        yield
    finally:
        random.randint = shared
