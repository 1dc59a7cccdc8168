"""`predict`: a model that was saved from a table, on new rows."""

import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from scipy import special

from ..errors import KoptError, describe, known_keywords
from ..tables import parsing, reading
from ..tables.columns import Column
from ..tables.encoding import Encoding, Feature
from ..tables.layout import Cells
from ..tables.options import FOR_READING, Options, as_keywords, spelled

_FAR_OUT = 30


@known_keywords
@as_keywords(FOR_READING)
def predict(model: str | Path, file: pd.DataFrame | str | Path, **table: Any) -> pd.DataFrame:
    """Return a DataFrame with each row's `prediction`, and its `probability_<class>` if any.

    Args:
        model: A `.keras` file that `compare` or `train` saved from a table.
        file: A DataFrame or a table's path, with the model's columns in any order.
        **table
    """
    encoding = Encoding.read_from(Path(model))
    options = Options(**table)
    cells = reading.read(file, [x.name for x in encoding.features], options)
    columns = _columns(cells, encoding, options)
    try:
        network = keras.models.load_model(model, compile=False)
    except Exception as error:
        raise KoptError(f"Can't load {model}. {describe(error)}") from error
    outputs = np.zeros((0, network.output_shape[-1]))
    if len(cells.rows):
        inputs = encoding.inputs(columns)
        outputs = network.predict(inputs, batch_size=4096, verbose=0).astype("float64")
    result = _decoded(outputs, encoding)
    return result.set_axis(file.index) if isinstance(file, pd.DataFrame) else result


def _columns(cells: Cells, encoding: Encoding, options: Options) -> list[Column]:
    names = {x.name: spelled(x.name, cells.columns) for x in encoding.features}
    if missing := [repr(name) for name, found in names.items() if found is None]:
        raise KoptError(
            f"{cells.source} lacks what the model needs: the column {', '.join(missing[:40])}."
        )
    own = {name: cells.columns[str(found)] for name, found in names.items()}
    wanted = {x.name: _wanted(x) for x in encoding.features}
    parsed = parsing.Parser(cells, options).parse(own, wanted)
    for feature in encoding.features:
        _check(parsed[feature.name], feature, cells.rows)
    return [parsed[x.name] for x in encoding.features]


def _wanted(feature: Feature) -> parsing.Wanted:
    """What the model knows as a category doesn't stand for a missing value."""
    missing = tuple(x for x in parsing.Wanted.missing if not x or x not in feature.levels)
    return parsing.Wanted(feature.kind, missing, feature.mean if feature.kind == "date" else None)


def _check(column: Column, feature: Feature, rows: np.ndarray) -> None:
    if column.unit and feature.unit and column.unit != feature.unit:
        raise KoptError(
            f"Column {column.name!r} is in {column.unit}, but the model knows {feature.unit}."
        )
    if feature.kind == "numeric" and feature.scale:
        is_far = np.abs(column.values - feature.mean) > _FAR_OUT * feature.scale
        if is_far.sum() > len(rows) / 2:
            at = is_far.argmax()
            warnings.warn(
                f"Most of column {column.name!r} is far from the {feature.mean:.4g} or so that the "
                f"model knows, such as {column.values[at]:.7g} in row {rows[at]}. "
                "Is it in other units?",
                stacklevel=4,
            )


def _decoded(outputs: np.ndarray, encoding: Encoding) -> pd.DataFrame:
    if not encoding.classes:
        return pd.DataFrame({"prediction": outputs[:, 0] * encoding.scale + encoding.mean})
    # For two classes, the one output is the second's logit against the first's 0.
    logits = np.hstack([np.zeros_like(outputs), outputs]) if outputs.shape[1] == 1 else outputs
    shares = special.softmax(logits, axis=1)
    result = pd.DataFrame(shares, columns=[f"probability_{x}" for x in encoding.classes])
    result.insert(0, "prediction", pd.Index(encoding.classes)[shares.argmax(1)])
    return result
