"""`predict`: a model that was saved from a table, on new rows."""

import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from scipy import special

from ..errors import KoptError, describe, known_keywords
from ..tables import new_rows, reading
from ..tables.encoding import Encoding
from ..tables.options import FOR_READING, Options, as_keywords, check_size


@known_keywords
@as_keywords(FOR_READING)
def predict(model: str | Path, file: pd.DataFrame | str | Path, **table: Any) -> pd.DataFrame:
    """Return a DataFrame with each row's `prediction`, and its `probability_<class>` if any.

    A row without any value gets none. Warnings count the cells that the model couldn't use.

    Args:
        model: A `.keras` file that `compare` or `train` saved from a table.
        file: A DataFrame or a table's path, with the model's columns in any order.
        **table
    """
    encoding = Encoding.read_from(Path(model))
    options = Options(**table)
    cells = reading.read(file, [x.name for x in encoding.features], options)
    check_size("Once encoded, the table", 0, 0, numbers=len(cells.rows) * encoding.width)
    columns = new_rows.read(cells, list(encoding.features), options)
    try:
        network = keras.models.load_model(model, compile=False)
    except Exception as error:
        raise KoptError(f"Can't load {model}. {describe(error)}") from error
    is_used = ~np.all([x.is_missing for x in columns], axis=0)
    for column, feature in zip(columns, encoding.features, strict=True):
        new_rows.warn(column, feature, cells.rows, is_used)
    outputs = np.zeros((0, network.output_shape[-1]))
    if is_used.any():
        inputs = encoding.inputs(columns)[is_used]
        outputs = network.predict(inputs, batch_size=4096, verbose=0).astype("float64")
    result = _decoded(outputs, encoding).set_axis(cells.rows[is_used])
    every = np.sort([*cells.rows, *(x for rows in cells.skipped.values() for x in rows)])
    if len(empty := np.setdiff1d(every, result.index)):
        count = f"{len(empty):,} (first in row {empty[0]})"
        warnings.warn(f"Rows without data, which get no prediction: {count}.", stacklevel=3)
        # A class such as 1 would otherwise become 1.0.
        result = result.astype({"prediction": object if encoding.classes else float}).reindex(every)
    return result.set_axis(file.index if isinstance(file, pd.DataFrame) else range(len(result)))


def _decoded(outputs: np.ndarray, encoding: Encoding) -> pd.DataFrame:
    if not encoding.classes:
        return pd.DataFrame({"prediction": encoding.in_own_units(outputs[:, 0])})
    # For two classes, the one output is the second's logit against the first's 0.
    logits = np.hstack([np.zeros_like(outputs), outputs]) if outputs.shape[1] == 1 else outputs
    shares = special.softmax(logits, axis=1)
    result = pd.DataFrame(shares, columns=[f"probability_{x}" for x in encoding.classes])
    result.insert(0, "prediction", pd.Index(encoding.classes)[shares.argmax(1)])
    return result
