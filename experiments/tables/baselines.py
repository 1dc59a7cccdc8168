"""What simpler models score on a table, by the network's own loss and metrics."""

import warnings
from typing import Any

import numpy as np
from sklearn import dummy, ensemble, linear_model, metrics

from ..problems.problem import Splits
from .encoding import Encoding

_MOST_TREES = 2000


def _models(classes: int, stops: bool) -> dict[str, Any]:
    boosting = {"early_stopping": stops, "random_state": 0}
    if not classes:
        return {
            "the mean": dummy.DummyRegressor(),
            "a linear model": linear_model.Ridge(),
            "gradient boosting": ensemble.HistGradientBoostingRegressor(**boosting),
        }
    # Each round grows a tree for every class.
    rounds = int(np.clip(_MOST_TREES // classes, 10, 100))
    return {
        "the prior": dummy.DummyClassifier(),
        "a linear model": linear_model.LogisticRegression(max_iter=200),
        "gradient boosting": ensemble.HistGradientBoostingClassifier(max_iter=rounds, **boosting),
    }


def _scores(model: Any, x: np.ndarray, y: np.ndarray, encoding: Encoding) -> dict[str, float]:
    if not (classes := len(encoding.classes)):
        outputs = model.predict(x)
        errors = np.abs(encoding.in_own_units(outputs) - encoding.in_own_units(y))
        loss, rmse = np.mean((outputs - y) ** 2), np.sqrt(np.mean(errors**2))
        return {"loss": loss, "mae": errors.mean(), "rmse": rmse}
    y, shares = y.astype("int64"), np.zeros((len(y), classes))
    shares[:, model.classes_.astype("int64")] = model.predict_proba(x)
    found = {
        "loss": -np.log(np.maximum(shares[np.arange(len(y)), y], 1e-7)).mean(),
        "accuracy": np.mean(shares.argmax(1) == y),
    }
    if classes > 2:
        return found | {"balanced_accuracy": metrics.balanced_accuracy_score(y, shares.argmax(1))}
    return found | {"auc": metrics.roc_auc_score(y, shares[:, 1])}


def score(splits: Splits, encoding: Encoding) -> dict[str, dict[str, float]]:
    """By model, the one that ignores its inputs first."""
    classes = len(encoding.classes)
    data = {name: (x.data[0], x.data[1].ravel()) for name, x in splits._asdict().items() if x}
    x, y = data["train"]
    stopping = {}
    if splits.stopping:
        x_stop, y_stop = data["stopping"]
        usable = np.isin(y_stop, y) if classes else slice(None)
        stopping = {"X_val": x_stop[usable], "y_val": y_stop[usable]}
    models, found = _models(classes, bool(stopping)), {}
    with warnings.catch_warnings(action="ignore"):
        for name, model in models.items():
            if classes and len(np.unique(y)) < 2:
                model = dummy.DummyClassifier()
            model.fit(x, y, **stopping if hasattr(model, "early_stopping") else {})
            found[name] = {
                f"{prefix}_{metric}": float(value)
                for prefix, part in (("val", "validation"), ("test", "test"))
                for metric, value in _scores(model, *data[part], encoding).items()
            }
    return found
