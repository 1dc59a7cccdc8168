"""Problems: data, a model and a loss. They know no optimizer."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from .. import userfiles
from ..errors import KoptError, describe

if TYPE_CHECKING:
    from .problem import Problem

# name: module, function, arguments, description
BUILT_IN: dict[str, tuple[str, str, tuple[str, ...], str]] = {
    "digits": ("bundled", "digits", (), "8×8 handwritten digits, MLP 64-64-10"),
    "breast-cancer": ("bundled", "breast_cancer", (), "tumour diagnosis, MLP 30-32-1"),
    "diabetes": ("bundled", "diabetes", (), "disease progression, MLP 10-32-1"),
    "linear": ("synthetic", "linear", (), "least squares with condition number 100"),
    "sparse": ("synthetic", "sparse", (), "an embedding of features from frequent to rare"),
    "mnist1d-linear": ("mnist1d", "problem", ("linear",), "MNIST-1D, logistic regression"),
    "mnist1d-mlp": ("mnist1d", "problem", ("mlp",), "MNIST-1D, residual MLP"),
    "mnist1d-cnn": ("mnist1d", "problem", ("cnn",), "MNIST-1D, three convolutions"),
    "mnist1d-transformer": ("mnist1d", "problem", ("transformer",), "MNIST-1D, small transformer"),
    "fashion-mlp": ("fashion", "problem", ("mlp",), "Fashion-MNIST, MLP 784-128-10 (a download)"),
    "fashion-cnn": ("fashion", "problem", ("cnn",), "Fashion-MNIST, two convolutions (a download)"),
}


def spelled(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def load(name: str, data_dir: str | Path | None = None) -> "Problem":
    """A built-in problem, or that of `file.py:name`."""
    if spelled(name) not in BUILT_IN:
        return _from_file(name)
    module, function, arguments, _ = BUILT_IN[spelled(name)]
    make = getattr(importlib.import_module(f".builtin.{module}", __name__), function)
    found = make(*arguments, **{"data_dir": Path(data_dir)} if data_dir else {})
    found.name, found.is_small = spelled(name), True
    return found


def _from_file(reference: str) -> "Problem":
    from .problem import Problem

    found = userfiles.load(reference)
    try:
        found = found() if callable(found) else found
    except Exception as error:
        raise KoptError(f"Calling {reference} failed. {describe(error)}") from error
    if not isinstance(found, Problem):
        raise KoptError(f"{reference} must be a Problem, or a function that returns one.")
    file, _, name = reference.rpartition(":")
    found.name = found.name or f"{Path(file).stem}.{name}"
    found.source = f"{Path(file).resolve()}:{name}"
    return found
