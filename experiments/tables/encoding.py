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
from . import dates
from .columns import Column, Kind, Spelling
from .options import check_size

MAX_LEVELS = 100
FORMAT = 2
_ENTRY = "kopt-table.json"
_LARGEST_JSON, _ENOUGH = 2**26, 100_000
_STRAY = 7
"""A value that lies this many times the usual range's width outside it is taken for missing."""
_YEAR, _WEEK, _DAY = 365.25, 7.0, 1.0


@dataclass(frozen=True)
class Feature:
    """How one column becomes inputs.

    Attributes:
        scale: None for a date whose trend is no input.
        marks_missing: Whether an input says that the value is missing.
        periods: In days. A date's place in each of them is two inputs.
        levels: The categories that have an input. The empty one stands for missing.
        bounds: Its `usual_range`, to which values are clipped.
        knee: If given, a value x becomes asinh(x / knee), which shortens a long tail.
        spelling: None in format 1, which has no `bounds` or `knee` either.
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
    bounds: Sequence[float] = (-np.inf, np.inf)
    knee: float | None = None
    spelling: Spelling | None = None

    def encode(self, column: Column) -> np.ndarray:
        """A missing number becomes the mean, and a rare or new category sets no input."""
        if self.kind == "categorical":
            # The code of a missing value is -1, so it takes the last of these.
            places = pd.Index(self.levels, dtype=object).get_indexer([*column.keys, ""])
            return (places[column.values, None] == np.arange(self.width)).astype("float32")
        values = column.values.astype("float64")[:, None]
        angles = 2 * np.pi * values / np.array(self.periods)
        parts, values = [np.sin(angles), np.cos(angles)], _tamed(values, self.bounds, self.knee)
        if self.scale is not None:
            parts.append((values - self.mean) / self.scale)
        if self.marks_missing:
            parts.append(np.isnan(values))
        return np.nan_to_num(np.hstack(parts)).astype("float32")


def usual_range(known: np.ndarray) -> tuple[float, float]:
    """All but a hundredth at each end, and as much again on either side. No one cell moves it."""
    if not len(known):
        return 0.0, 0.0
    # Also among the distinct values, or a column that is mostly 0 would have no range.
    samples = (some := known[:: 1 + len(known) // _ENOUGH]), np.unique(some)
    low = min(np.quantile(x, 0.01, method="higher") for x in samples)
    high = max(np.quantile(x, 0.99, method="lower") for x in samples)
    low, high = map(float, (low, high) if low < high else (known.min(), known.max()))
    return 2 * low - high, 2 * high - low


def _tamed(values: np.ndarray, bounds: Sequence[float], knee: float | None) -> np.ndarray:
    clipped = np.clip(values, bounds[0], bounds[1])
    usable = np.where(np.abs(values - clipped) > _STRAY * np.ptp(bounds), np.nan, clipped)
    return usable if knee is None else np.arcsinh(usable / knee)


def _knee(known: np.ndarray) -> float | None:
    """For values with a long tail and none below 0: a small one, from which on they're logged."""
    if not len(known) or known.min() < 0:
        return None
    middle, top = np.quantile(known, [0.5, 0.99], method="lower")
    # Small counts keep their scale, on which a model learns their mean.
    is_long = top > 5 * middle > (0 if np.any(known % 1) else 25)
    return float(np.quantile(known[known > 0], 0.1)) if is_long else None


def log_offset(target: Column) -> float | None:
    """What to add to a target with a long tail, before its logarithm is taken."""
    knee = _knee(target.values) if target.kind == "numeric" else None
    return 0.0 if knee and target.values.min() > 0 else knee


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
        periods = [_DAY] if column.spelling.get("times") == dates.CLOCK else periods
    if is_time and kind == "date":
        periods = [x for x in periods if np.ptp(known) >= 2 * x]
    values = column.values[train].astype("float64")
    bounds = usual_range(values[~np.isnan(values)])
    knee = _knee(known) if kind == "numeric" else None
    mean, scale = _standardized(_tamed(values, bounds, knee))
    has_trend, marks_missing = not (is_time and kind == "date"), len(known) < len(own)
    width = 2 * len(periods) + has_trend + marks_missing
    trend = Feature(name, kind, width, column.unit, mean, scale if has_trend else None)
    learned: dict[str, Any] = {"bounds": bounds, "knee": knee, "spelling": column.spelling}
    return dataclasses.replace(trend, marks_missing=marks_missing, periods=periods, **learned)


@dataclass(frozen=True)
class Encoding:
    """All that `predict` needs beside the model.

    Attributes:
        classes: Their labels, in the order of the model's outputs; none for regression.
        mean: With `scale`, what the target of a regression was standardized by.
        offset: If given, the model learns the logarithm of the target plus this, only centered.
        floor: No prediction is lower. It is 0 for a target that is never negative.
    """

    features: Sequence[Feature]
    target: str
    classes: Sequence[Any] = field(default_factory=list)
    mean: float = 0.0
    scale: float = 1.0
    offset: float | None = None
    floor: float | None = None

    @classmethod
    def of(cls, features: Sequence[Feature], target: Column, train: np.ndarray) -> "Encoding":
        if target.kind == "numeric":
            values, offset = target.values[train].astype("float64"), log_offset(target)
            learned = values if offset is None else np.log(values + offset)
            (mean, scale), floor = _standardized(learned), 0 if values.min() >= 0 else None
            scale = scale if offset is None else 1.0
            return cls(features, target.name, [], mean, scale, offset, floor)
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
        values = target.values.astype("float64")[:, None]
        learned = values if self.offset is None else np.log(values + self.offset)
        return (learned - self.mean) / self.scale

    def in_own_units(self, outputs: np.ndarray) -> np.ndarray:
        """The inverse of `targets`, for a regression."""
        values = outputs.astype("float64") * self.scale + self.mean
        values = values if self.offset is None else np.exp(values) - self.offset
        return np.clip(values, self.floor, np.inf)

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
                sizes = {x.filename: x.file_size for x in archive.infolist()}
                check_size(model_file.name, 0, 0, sum(sizes.values()))
                if max(sizes[_ENTRY], sizes.get("config.json", 0)) > _LARGEST_JSON:
                    raise KoptError(f"{model_file.name} has over 64 MiB of JSON, the limit.")
                stored = json.loads(archive.open(_ENTRY).read(_LARGEST_JSON))
            if stored.pop("format") > FORMAT:
                raise KoptError(f"{model_file.name} was saved by a newer kopt. Upgrade it.")
            return cls(**stored | {"features": [Feature(**x) for x in stored["features"]]})
        except (AttributeError, KeyError, TypeError, json.JSONDecodeError, zipfile.BadZipFile):
            raise KoptError(
                f"{model_file.name} holds no table's encoding. Write one with "
                "`kopt compare TABLE --target COLUMN --save model.keras`."
            ) from None
