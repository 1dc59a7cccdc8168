"""Muon, SOAP and Shampoo on a transformer, beside AdamW, Optax's Muon and PyTorch's.

    python benchmarks/matrices.py [step] [first] [fit] [xla] [--size narrow|wide|gpt2]

It runs on the backend that KERAS_BACKEND names, and needs neither MLflow nor another backend.
"""

import argparse
import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import layers
from kopt.experiments.training.backend import devices
from steppers import BACKEND, Shapes, Step, keras_step, optax_step, torch_step
from timing import clock, machine, race, report, summarize

import kopt


class Size(NamedTuple):
    width: int
    words: int
    batch: tuple[int, int]
    blocks: int = 12


SIZES = {
    "narrow": Size(64, 256, (8, 32)),
    "wide": Size(256, 1024, (8, 64)),
    "gpt2": Size(768, 50_304, (16, 512)),
}
RULES = {"Muon": kopt.Muon, "SOAP": kopt.SOAP, "Shampoo": kopt.Shampoo}
PERIOD = 10
"""The steps between two refreshes of a preconditioner."""


def hidden_matrices(size: Size) -> Shapes:
    n = size.width
    return [*[(n, n)] * 4, (n, 4 * n), (4 * n, n)] * size.blocks


def transformer(size: Size) -> keras.Model:
    heads = max(2, size.width // 64)
    tokens = keras.Input(size.batch[1:], dtype="int32")
    x = layers.Embedding(size.words, size.width)(tokens)
    for _ in range(size.blocks):
        y = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(heads, size.width // heads)(y, y, use_causal_mask=True)
        y = layers.Dense(4 * size.width, activation="gelu")(layers.LayerNormalization()(x))
        x += layers.Dense(size.width)(y)
    return keras.Model(tokens, layers.Dense(size.words)(layers.LayerNormalization()(x)))


def period(step: Step) -> Step:
    return lambda: [step() for _ in range(PERIOD)]


def step(size: Size) -> None:
    shapes = hidden_matrices(size)
    optimizers = {"kopt": kopt.Muon(), "AdamW": kopt.AdamW(), "Shampoo": kopt.Shampoo()}
    optimizers["SOAP"] = kopt.SOAP()
    optimizers["SOAP, short sides only"] = kopt.SOAP(max_precondition_dim=size.width)
    optimizers["Keras's Muon"] = keras.optimizers.Muon()
    rivals = {name: keras_step(optimizer, shapes) for name, optimizer in optimizers.items()}
    if BACKEND == "jax" and importlib.util.find_spec("optax"):
        rivals["Optax's Muon"] = optax_step("muon", shapes)
    if BACKEND == "torch":
        rivals["PyTorch's Muon"] = torch_step(lambda torch, w: torch.optim.Muon(w), shapes)
    found = race({name: period(step) for name, step in rivals.items()}, 5)
    report(f"Ten steps on {len(shapes)} hidden matrices, beside kopt's Muon", found)


def epoch(model: keras.Model, size: Size, steps: int) -> Callable[[], object]:
    count, length = size.batch
    tokens = np.random.default_rng(0).integers(size.words, size=(steps * count, length + 1))
    x, y = tokens[:, :-1].astype("int32"), tokens[:, 1:].astype("int32")
    return lambda: model.fit(x, y, batch_size=count, shuffle=False, verbose=0)


def compiled(size: Size, optimizer: keras.Optimizer) -> keras.Model:
    model = transformer(size)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def first(size: Size) -> None:
    """A first AdamW pays for whatever any first step needs, and isn't counted."""
    epoch(compiled(size, kopt.AdamW()), size, 1)()
    kinds = {"kopt": kopt.AdamW, **RULES}
    seconds: dict[str, list[float]] = {name: [] for name in kinds}
    for _, (name, kind) in itertools.product(range(3), kinds.items()):
        keras.utils.clear_session()
        seconds[name].append(clock(epoch(compiled(size, kind()), size, 1)))
    report("The first step of `fit`, beside AdamW", {k: summarize(x) for k, x in seconds.items()})


def fit(size: Size) -> None:
    kinds = {"kopt": kopt.AdamW, "Keras's AdamW": keras.optimizers.AdamW, **RULES}
    rivals = {name: epoch(compiled(size, kind()), size, PERIOD) for name, kind in kinds.items()}
    report("A `fit` of ten steps, beside kopt's AdamW", race(rivals, 5))


def xla(size: Size) -> None:
    """On a GPU, TensorFlow's `fit` always compiles with XLA."""
    if BACKEND != "tensorflow":
        return
    x = np.random.default_rng(0).standard_normal((32 * PERIOD, 512), "float32")

    def one_layer(kind: type, jit_compile: bool) -> Callable[[], object]:
        parts = [keras.Input((512,)), layers.Dense(512, activation="relu"), layers.Dense(1)]
        model = keras.Sequential(parts)
        model.compile(kind(), "mse", jit_compile=jit_compile)
        return functools.partial(model.fit, x, x[:, :1], batch_size=32, verbose=0)

    one_layer(kopt.AdamW, True)()
    for name, kind in RULES.items():
        seconds: dict[str, list[float]] = {"graph": [], "XLA": []}
        for _ in range(3):
            fits = {"graph": one_layer(kind, False), "XLA": one_layer(kind, True)}
            for how, work in fits.items():
                seconds[how].append(clock(work))
        firsts = {how: summarize(x) for how, x in seconds.items()}
        report(f"{name} on a 512×512 layer: the first epoch of ten steps", firsts, "graph")
        report(f"{name} on a 512×512 layer: a later epoch", race(fits, 5), "graph")


if __name__ == "__main__":
    sections = {x.__name__: x for x in (step, first, fit, xla)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(sections))
    parser.add_argument("--size", default="narrow", choices=SIZES)
    arguments = parser.parse_args()
    if arguments.size == "gpt2":
        keras.config.set_dtype_policy("mixed_bfloat16")
    print(f"{machine()}; Keras {keras.__version__} on {BACKEND} ({devices.name()})")
    for section in arguments.sections:
        sections[section](SIZES[arguments.size])
