"""MNIST-1D and its published models (Greydanus and Kobak, 2024), and a small transformer."""

import functools
import importlib.metadata
import os
from pathlib import Path

import keras
import numpy as np
from keras import layers

from ...files import replacing
from ...seeding import untouched_random_state
from ..models import compiled
from ..problem import Problem
from ..resampling import standard_split

LENGTH, CLASSES = 40, 10


def arrays() -> dict[str, np.ndarray]:
    """The 4,000 training and 1,000 test examples. Making them takes seconds, so they are cached."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kopt"
    cache = folder / f"mnist1d-{importlib.metadata.version('mnist1d')}.npz"
    if not cache.exists():
        from mnist1d.data import make_dataset

        with untouched_random_state():
            made = make_dataset()
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(cache) as file:
            np.savez(file, **{name: made[name] for name in ("x", "y", "x_test", "y_test")})
    with np.load(cache) as stored:
        return dict(stored)


def _transformer(x: keras.KerasTensor) -> keras.KerasTensor:
    x = layers.Conv1D(32, 8, strides=4, padding="same")(layers.Reshape((LENGTH, 1))(x))
    # A lookup by position, made of built-in layers so that a saved model needs no custom class.
    positions = keras.ops.cumsum(keras.ops.ones_like(x[:, :, 0], dtype="int32"), axis=1) - 1
    x = x + layers.Embedding(LENGTH // 4, 32, name="positions")(positions)
    normal = layers.LayerNormalization()(x)
    x = x + layers.MultiHeadAttention(2, 16)(normal, normal)
    x = x + layers.Dense(32)(layers.Dense(64, activation="relu")(layers.LayerNormalization()(x)))
    return layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x))


def build(kind: str) -> keras.Model:
    inputs = x = keras.Input((LENGTH,))
    if kind == "mlp":
        x = layers.Dense(100, activation="relu")(x)
        x = x + layers.Dense(100, activation="relu")(x)
    elif kind == "cnn":
        x = layers.Reshape((LENGTH, 1))(x)
        for width in (5, 3, 3):
            x = layers.Conv1D(25, width, strides=2, activation="relu")(layers.ZeroPadding1D(1)(x))
        x = layers.Flatten()(x)
    elif kind == "transformer":
        x = _transformer(x)
    return compiled(inputs, x, CLASSES)


def problem(kind: str) -> Problem:
    data = arrays()
    train, validation = standard_split(data["y"])
    # The package scales by all 5,000 examples; scale again by the training split alone.
    mean, deviation = data["x"][train].mean(), data["x"][train].std()
    x, x_test = (data["x"] - mean) / deviation, (data["x_test"] - mean) / deviation
    splits = [(x[rows], data["y"][rows]) for rows in (train, validation)]
    splits.append((x_test, data["y_test"]))
    return Problem(functools.partial(build, kind), *splits, batch_size=100)
