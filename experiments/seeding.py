"""Using the global random generators without disturbing the user's program."""

import contextlib
import random
import sys
from collections.abc import Iterator

import keras
import numpy as np

from kopt.backend.keras_globals import global_seed_kept, seed_global_generator

ODD_SEED = 104_729
"""The seed for fingerprints. Under seed 0, a global generator looks just like one fixed at 0."""


def seed_all(seed: int, with_tensorflow: bool = True) -> None:
    """Seeding TensorFlow empties its caches, after which it compiles much of each step again."""
    # On another backend, Keras might import TensorFlow only to seed it, which takes 600 MB.
    if with_tensorflow and "tensorflow" in sys.modules:
        keras.utils.set_random_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    seed_global_generator(seed)
    # A `DataLoader` shuffles with PyTorch's generator, whatever the backend.
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


@contextlib.contextmanager
def untouched_random_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch = sys.modules.get("torch")
    try:
        with global_seed_kept(), torch.random.fork_rng([]) if torch else contextlib.nullcontext():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def untouched_tensorflow_seed() -> Iterator[None]:
    """Left set, it would give the user's own `tf.data` stream the same noise in every epoch.

    This goes around a whole study, since setting it for each trial would be slow.
    """
    before = None
    # With deterministic operations, TensorFlow raises if there is no seed.
    with contextlib.suppress(RuntimeError):
        if tf := sys.modules.get("tensorflow"):
            before = tf.compat.v1.get_seed(None)[0]
    try:
        yield
    finally:
        if tf := sys.modules.get("tensorflow"):
            tf.random.set_seed(before)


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
