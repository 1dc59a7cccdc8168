"""What the lab needs of the insides of Keras's models."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR
from keras.src.trainers.trainer import model_supports_jit
from keras.src.utils.rng_utils import GLOBAL_RANDOM_SEED

from .base import Tensor, Variable

_NUMBERING = "object_name_uids"


def new_train_function(model: keras.Model, adapt: Callable[[Any], Any]) -> Any:
    """What `fit` calls, made anew for the model's present optimizer, with `adapt` on each batch."""
    step, attributes = model.train_step, vars(model)
    before = {name: attributes[name] for name in ("train_step",) if name in attributes}
    # Being a new function, it also keeps JAX from reusing a trace that holds an older optimizer.
    attributes["train_step"] = lambda *args: step(*args[:-1], adapt(args[-1]))
    original = model.train_function
    try:
        model.make_train_function(force=True)
        return model.train_function
    finally:
        del attributes["train_step"]
        attributes.update(before)
        model.train_function = original


def allows_xla(model: keras.Model) -> bool:
    """Keras's rule: not with a layer that can't be compiled, on Metal, or with determinism on."""
    return model_supports_jit(model)


def function_arguments(part: Any) -> dict[str, Any]:
    """Those of the function in a loss or metric. A config may lack some, such as Huber's delta."""
    return getattr(part, "_fn_kwargs", {})


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    return model._compile_config.config


def build_metrics(model: keras.Model, batch: Any) -> None:
    """Make the variables of the model's loss and metrics, as `fit` does before JAX's first step."""
    model._symbolic_build(data_batch=batch)


def put_values(variables: Iterable[Variable], values: Iterable[Tensor]) -> None:
    """For JAX arrays that a step returned. `assign` would take longer than a small epoch."""
    for variable, value in zip(variables, values, strict=True):
        variable._value = value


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
