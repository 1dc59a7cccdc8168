"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017)."""

import functools
import gzip
import zlib
from pathlib import Path

import keras
import numpy as np
from keras import layers

from ...errors import KoptError, describe
from ..models import compiled
from ..problem import Problem
from ..resampling import standard_split


def _read_idx(folder: Path, stem: str, axes: int) -> np.ndarray:
    name = f"{stem}-idx{axes}-ubyte"
    path = next((p for p in (folder / f"{name}.gz", folder / name) if p.is_file()), None)
    if path is None:
        raise KoptError(f"{folder} has neither {name}.gz nor {name}.")
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = np.frombuffer(raw, ">u4", axes + 1)
        if magic != 0x800 + axes or shape[1:] not in ([], [28, 28]):
            raise ValueError("it has the wrong header")
        return np.frombuffer(raw, np.uint8, offset=4 * (axes + 1)).reshape(shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise KoptError(f"{path} is not a whole Fashion-MNIST IDX file: {error}") from error


def arrays(data_dir: Path | None) -> list[tuple[np.ndarray, np.ndarray]]:
    if data_dir is not None:
        return [
            (_read_idx(data_dir, f"{part}-images", 3), _read_idx(data_dir, f"{part}-labels", 1))
            for part in ("train", "t10k")
        ]
    try:
        return keras.datasets.fashion_mnist.load_data()
    except Exception as error:
        raise KoptError(
            "Fashion-MNIST couldn't be downloaded. Give the folder of its IDX files with "
            f"--data-dir. ({describe(error)})"
        ) from error


def build(kind: str) -> keras.Model:
    inputs = x = keras.Input((28, 28, 1))
    if kind == "cnn":
        for filters in (8, 16):
            x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, activation="relu")(x))
    hidden = layers.Dense(64 if kind == "cnn" else 128, activation="relu")(layers.Flatten()(x))
    return compiled(inputs, hidden, 10)


def problem(kind: str, data_dir: Path | None = None) -> Problem:
    (x, y), (x_test, y_test) = arrays(data_dir)
    train, validation = standard_split(y)
    mean, deviation = (np.float32(f(x[train], dtype="float64")) for f in (np.mean, np.std))

    def prepare(images: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (images[..., None] - mean) / deviation, labels.astype("int32")

    splits = [(x[train], y[train]), (x[validation], y[validation]), (x_test, y_test)]
    build_model = functools.partial(build, kind)
    return Problem(build_model, *(prepare(*split) for split in splits), epochs=3, batch_size=128)
