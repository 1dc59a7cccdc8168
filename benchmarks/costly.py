"""Models that are costly to fit, for the truth tables and for real studies."""

import ast
import functools
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from kopt.experiments.problems.builtin import mnist1d

import kopt

PRESET = "hf://sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "tkinter", "unittest", "xml")


class Task(NamedTuple):
    """`build` gives a new model, compiled with AdamW at the user's `rate`."""

    build: Callable[[], keras.Model]
    train: tuple[Any, np.ndarray]
    validation: tuple[Any, np.ndarray]
    batch_size: int
    steps: int
    rate: float


def compiled(model: keras.Model, optimizer: keras.Optimizer) -> keras.Model:
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def validation_loss(model: keras.Model, task: Task) -> float:
    return model.evaluate(*task.validation, batch_size=256, verbose=0, return_dict=True)["loss"]


def docstrings(package: str) -> list[str]:
    """The first line of each docstring in a package of Python's standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py"))
    nodes = (
        x
        for file in files
        if "test" not in file.parts
        for x in ast.walk(ast.parse(file.read_bytes()))
    )
    found = (ast.get_docstring(x) for x in nodes if isinstance(x, ast.FunctionDef | ast.ClassDef))
    return sorted({text.splitlines()[0] for text in found if text})


def minilm(examples: int, steps: int) -> Task:
    """A pretrained MiniLM, its words' table frozen, tells which package a docstring is from."""
    from keras_hub import models

    rng = np.random.default_rng(0)
    pairs = [
        (x, i) for i, name in enumerate(PACKAGES) for x in rng.permutation(docstrings(name))[:100]
    ]
    texts, labels = zip(*(pairs[i] for i in rng.permutation(len(pairs))), strict=True)
    tokenize = models.BertTextClassifierPreprocessor.from_preset(PRESET, sequence_length=12)
    x = keras.tree.map_structure(keras.ops.convert_to_numpy, tokenize([*map(str, texts)]))
    pretrained = models.BertBackbone.from_preset(PRESET)
    config, weights = pretrained.get_config(), pretrained.get_weights()

    def rows(part: slice) -> tuple[Any, np.ndarray]:
        return {name: column[part] for name, column in x.items()}, np.array(labels, "int32")[part]

    def build() -> keras.Model:
        backbone = models.BertBackbone.from_config(config)
        backbone.set_weights(weights)
        backbone.token_embedding.trainable = False
        first_token = backbone(backbone.input)["sequence_output"][:, 0]
        model = keras.Model(backbone.input, keras.layers.Dense(len(PACKAGES))(first_token))
        return compiled(model, kopt.AdamW(2e-5))

    return Task(build, rows(slice(examples)), rows(slice(-256, None)), 8, steps, 2e-5)


def of_mnist1d(kind: str, steps: int) -> Task:
    problem = mnist1d.problem(kind)

    def build() -> keras.Model:
        return compiled(mnist1d.build(kind), kopt.AdamW(1e-3))

    return Task(build, problem.train.data, problem.validation.data, 100, steps, 1e-3)


TASKS = {
    "minilm": functools.partial(minilm, 480, 180),
    "minilm-few": functools.partial(minilm, 64, 160),
    "mnist1d-transformer": functools.partial(of_mnist1d, "transformer", 512),
    "mnist1d-cnn": functools.partial(of_mnist1d, "cnn", 2048),
}
