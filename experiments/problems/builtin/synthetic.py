"""Problems that are made to have one known difficulty."""

import functools

import keras
import numpy as np
from keras import layers, ops

from ..models import mlp
from ..problem import Problem
from ..resampling import Pool, Resampler

CONDITION_NUMBER = 100
VOCABULARY, TOKENS = 2000, 8


def linear() -> Problem:
    """Y = XW + b + e. The Hessian of the training loss has exactly `CONDITION_NUMBER`."""
    rng, examples, features = np.random.default_rng(0), 1500, 20
    raw, noise = rng.normal(size=(examples, features)), rng.normal(0, 0.1, (examples, 1))
    rotation = np.linalg.qr(rng.normal(size=(features, features)))[0]
    weights = rng.normal(size=(features, 1))

    def prepare(train: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Whiten the training inputs, then stretch them. The bias has the largest curvature, 1.
        x = raw - raw[train].mean(0)
        x = x @ np.linalg.inv(np.linalg.cholesky(x[train].T @ x[train] / len(train))).T
        x = x * np.sqrt(np.geomspace(1, 1 / CONDITION_NUMBER, features)) @ rotation
        return x, x @ weights + 0.5 + noise

    return Problem(functools.partial(mlp, features, (), None), Pool(Resampler(examples), prepare))


def _bag_of_tokens() -> keras.Model:
    tokens = keras.Input((TOKENS,), dtype="int32")
    effects = layers.Embedding(VOCABULARY, 1, embeddings_initializer="uniform", name="effects")
    model = keras.Model(tokens, ops.sum(effects(tokens), axis=1))
    model.compile(loss="mse", metrics=["mae"])
    return model


def sparse() -> Problem:
    """A sum of eight features' effects, plus noise. Feature k occurs in proportion to 1/k."""
    rng = np.random.default_rng(0)
    frequency = 1 / np.arange(1, VOCABULARY + 1)
    x = rng.choice(VOCABULARY, (6000, TOKENS), p=frequency / frequency.sum()).astype("int32")
    y = rng.normal(0, 0.5, VOCABULARY)[x].sum(1, keepdims=True) + rng.normal(0, 0.1, (len(x), 1))
    return Problem(_bag_of_tokens, (x, y), epochs=10)
