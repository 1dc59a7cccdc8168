"""Keras's private global state: how it numbers names, and its seed."""

import collections
import contextlib
import functools
from collections.abc import Iterator

import keras
from keras.src.backend.common import global_state
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR
from keras.src.utils.rng_utils import GLOBAL_RANDOM_SEED

_NUMBERING = "object_name_uids"


def numbering() -> dict[str, int]:
    """How many layers and metrics of each kind Keras has named so far."""
    return dict(global_state.get_global_attribute(_NUMBERING) or {})


@contextlib.contextmanager
def numbered_from(counts: dict[str, int]) -> Iterator[None]:
    """Name new layers and metrics as Keras did when it had this `numbering`."""
    before, during = numbering(), collections.defaultdict(int, counts)
    global_state.set_global_attribute(_NUMBERING, during)
    try:
        yield
    finally:
        during.update({name: max(count, during[name]) for name, count in before.items()})


@functools.cache
def _lasting_generator() -> keras.random.SeedGenerator:
    return keras.random.SeedGenerator(0)


def seed_global_generator(seed: int) -> None:
    """For `keras.random` without a seed. Keras would replace the one that traced steps hold."""
    _lasting_generator().state.assign([seed, 0])
    global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, _lasting_generator())
    global_state.set_global_attribute(GLOBAL_RANDOM_SEED, seed)


@contextlib.contextmanager
def global_seed_kept() -> Iterator[None]:
    names = GLOBAL_RANDOM_SEED, GLOBAL_SEED_GENERATOR
    before = {name: global_state.get_global_attribute(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            global_state.set_global_attribute(name, value)
