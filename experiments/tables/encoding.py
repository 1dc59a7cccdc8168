"""From columns to a model's inputs, and from its outputs back. It is saved as plain JSON.

All statistics come from the training rows. Only the number of inputs comes from all the rows that
training may see, so that it is the same in every split.
"""

import dataclasses
import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.preprocessing import StandardScaler

from ..errors import KoptError
from .columns import Column, Kind

MAX_LEVELS = 100
FORMAT = 1
_ENTRY = "kopt-table.json"
_YEAR, _WEEK, _DAY = 365.25, 7.0, 1.0


@dataclass(frozen=True)
class Feature:
    """How one column becomes inputs.

    Attributes:
        scale: None for a date whose trend is no input.
        marks_missing: Whether an input says that the value is missing.
        periods: In days. A date's place in each of them is two inputs.
        levels: The categories that have an input. The empty one stands for missing.
    """

    name: str
    kind: Kind
    width: int
    unit: str = ""
    mean: float = 0.0
    scale: float | None = 1.0
    marks_missing: bool = False
    periods: Sequence[float] = ()
    levels: Sequence[str] = ()

    def encode(self, column: Column) -> np.ndarray:
        """A missing number becomes the mean, and a rare or new category sets no input."""
        if self.kind == "categorical":
            # The code of a missing value is -1, so it takes the last of these.
            places = pd.Index(self.levels, dtype=object).get_indexer([*column.keys, ""])
            return (places[column.values, None] == np.arange(self.width)).astype("float32")
        values = column.values.astype("float64")[:, None]
        angles = 2 * np.pi * values / np.array(self.periods)
        parts = [np.sin(angles), np.cos(angles)]
        if self.scale is not None:
            parts.append((values - self.mean) / self.scale)
        if self.marks_missing:
            parts.append(np.isnan(values))
        return np.nan_to_num(np.hstack(parts)).astype("float32")


def _standardized(values: np.ndarray) -> tuple[float, float]:
    if np.isnan(values).all():
        return 0.0, 1.0
    scaler = StandardScaler().fit(values.astype("float64")[:, None])
    return float(scaler.mean_[0]), float(scaler.scale_[0])


def fit_feature(column: Column, train: np.ndarray, seen: np.ndarray, is_time: bool) -> Feature:
    """The trend of the time that splits the rows would only be known for the past."""
    name, kind, own = column.name, column.kind, column.values[seen]
    if kind == "categorical":
        counts = np.bincount(column.values[train] + 1)
        commonest = [i for i in np.argsort(-counts, kind="stable")[:MAX_LEVELS] if counts[i]]
        levels = [str(column.keys[i - 1]) if i else "" for i in sorted(commonest)]
        return Feature(name, kind, min(len(np.unique(own)), MAX_LEVELS), levels=levels)
    periods, known = [], own[~np.isnan(own)]
    if kind == "date":
        periods = [_YEAR, _WEEK, _DAY] if len(np.unique(known % 1)) > 1 else [_YEAR, _WEEK]
    if is_time and kind == "date":
        periods = [x for x in periods if np.ptp(known) >= 2 * x]
    mean, scale = _standardized(column.values[train])
    has_trend, marks_missing = not (is_time and kind == "date"), len(known) < len(own)
    width = 2 * len(periods) + has_trend + marks_missing
    return Feature(
        name, kind, width, column.unit, mean, scale if has_trend else None, marks_missing, periods
    )


@dataclass(frozen=True)
class Encoding:
    """All that `predict` needs beside the model.

    Attributes:
        classes: Their labels, in the order of the model's outputs; none for regression.
        mean: With `scale`, what the target of a regression was standardized by.
    """

    features: Sequence[Feature]
    target: str
    classes: Sequence[Any] = field(default_factory=list)
    mean: float = 0.0
    scale: float = 1.0

    @classmethod
    def of(cls, features: Sequence[Feature], target: Column, train: np.ndarray) -> "Encoding":
        if target.kind == "numeric":
            return cls(features, target.name, [], *_standardized(target.values[train]))
        labels = [
            x if isinstance(x, int | float) else str(x).strip() for x in target.labels.tolist()
        ]
        return cls(features, target.name, labels)

    @property
    def width(self) -> int:
        return sum(x.width for x in self.features)

    def inputs(self, columns: Sequence[Column]) -> np.ndarray:
        x, start = np.empty((len(columns[0].values), self.width), "float32"), 0
        for feature, column in zip(self.features, columns, strict=True):
            x[:, start : start + feature.width] = feature.encode(column)
            start += feature.width
        return x

    def targets(self, target: Column) -> np.ndarray:
        if len(self.classes) > 2:
            return target.values
        return ((target.values.astype("float64") - self.mean) / self.scale)[:, None]

    def add_to(self, model_file: Path) -> None:
        """Keras loads a model without minding other entries of its archive."""
        with zipfile.ZipFile(model_file, "a") as archive:
            archive.writestr(_ENTRY, json.dumps({"format": FORMAT, **dataclasses.asdict(self)}))

    @classmethod
    def read_from(cls, model_file: Path) -> "Encoding":
        if not model_file.is_file():
            raise KoptError(f"There is no file {model_file}.")
        try:
            with zipfile.ZipFile(model_file) as archive:
                stored = json.loads(archive.read(_ENTRY))
        except (KeyError, ValueError, zipfile.BadZipFile):
            raise KoptError(
                f"{model_file.name} holds no table's encoding. Write one with "
                "`kopt compare TABLE --target COLUMN --save model.keras`."
            ) from None
        if stored.pop("format") > FORMAT:
            raise KoptError(f"{model_file.name} was saved by a newer kopt. Upgrade it.")
        return cls(**stored | {"features": [Feature(**x) for x in stored["features"]]})
