"""Logging a user's own `fit` to MLflow."""

import math
import time
import warnings
import weakref
from typing import Any

import keras
from keras import ops

from .. import backend
from . import probes, recipes, records, tracking
from .tracking import Store, StoreError


class TrackingCallback(keras.callbacks.Callback):
    """Logs what `compare` logs, for any Keras optimizer on any backend.

    It writes into the active MLflow run, or else into a new run of `kopt/<experiment>`.

    Args:
        experiment: The experiment's name after `kopt/`.
        tracking_uri: MLflow's default store by default.
        seed: Logged as a param, since Keras doesn't say which seed was set.
    """

    def __init__(
        self, experiment: str = "fit", tracking_uri: str | None = None, seed: int | None = None
    ) -> None:
        super().__init__()
        self.experiment, self.tracking_uri, self.seed = experiment, tracking_uri, seed
        self.run_id: str | None = None
        self._abandon: Any = None
        self._probe: probes.GradientProbe | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        if self._abandon:
            self._abandon()
        self._store, active = Store(self.tracking_uri), tracking.active_run()
        optimizer = probes.inner_optimizer(self.model.optimizer)
        label = type(optimizer).__name__
        label = (
            label.lower()
            if type(optimizer).__module__.startswith("kopt.")
            else f"keras.{label}"
            if type(optimizer).__module__.startswith("keras.")
            else label
        )
        self._params: dict[str, Any] = recipes.settings_of(optimizer) | {
            "optimizer": label,
            "contender": label,
            "epochs": self.params["epochs"],
        }
        self._params |= {} if self.seed is None else {"seed": self.seed}
        self._offset = self._examples = 0
        self._seconds = 0.0
        if active and self.tracking_uri is None:
            self.run_id, self._abandon = active, None
            # A later `fit` in the same run carries its curves on.
            self._offset = len(self._store.history(active, "train_loss"))
        else:
            self.run_id = self._store.start(self._store.experiment(self.experiment), label, {})
            # Keras tells a callback nothing when `fit` raises.
            self._abandon = weakref.finalize(self, _end_quietly, self._store, self.run_id, "KILLED")
        self._watch_gradients()
        self._epochs_done = 0

    def _watch_gradients(self) -> None:
        optimizer = probes.inner_optimizer(self.model.optimizer)
        self._probe = getattr(vars(optimizer).get("apply"), "probe", None)
        if self._probe is None:
            self._probe = probes.GradientProbe(optimizer, self.params.get("steps") or 100)
            self.model.make_train_function(force=True)

    def _seen(self) -> int:
        """Keras weights the loss by the examples in each batch, so its count is theirs."""
        tracker = next((m for m in self.model.metrics if m.name == "loss"), None)
        return int(ops.convert_to_numpy(tracker.count)) if hasattr(tracker, "count") else 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._before = [
            ops.convert_to_numpy(w).astype("float32", copy=False)
            for w in self.model.trainable_variables
        ]
        self._start: float | None = time.perf_counter()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch > 0 and "batch_size" not in self._params:
            self._params["batch_size"] = self._seen() // batch
            self._end_of_compiling()

    def _end_of_compiling(self) -> None:
        assert self._start is not None
        self._compile_seconds, self._start = time.perf_counter() - self._start, time.perf_counter()

    def _end_of_training(self) -> None:
        if getattr(self, "_start", None) is not None:
            if "batch_size" not in self._params:
                self._params["batch_size"] = self._seen()
                self._end_of_compiling()
            self._examples += self._seen()
            self._seconds += time.perf_counter() - self._start  # type: ignore[operator]
            self._start = None

    def on_test_begin(self, logs: Any = None) -> None:
        self._end_of_training()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._end_of_training()
        optimizer = self.model.optimizer
        values = {
            k if k.startswith("val_") else f"train_{k}": float(x)
            for k, x in logs.items()
            if isinstance(x, int | float) and not k.startswith("learning_rate")
        }
        diverged = not all(math.isfinite(values.get(x, 0)) for x in ("train_loss", "val_loss"))
        moves = zip(self.model.trainable_variables, self._before, strict=True)
        values |= {
            "update_norm": math.sqrt(
                sum(float(((ops.convert_to_numpy(w) - x) ** 2).sum()) for w, x in moves)
            ),
            "updates": float(ops.convert_to_numpy(optimizer.iterations)),
            "examples": self._examples,
            "train_seconds": self._seconds,
        }
        if hasattr(optimizer, "learning_rate"):
            values["learning_rate"] = float(ops.convert_to_numpy(optimizer.learning_rate))
        if self._probe and backend.replica_count() == 1:
            values["grad_norm"] = self._probe.read()
        self._epochs_done += 1
        is_first = self._epochs_done == 1
        if is_first:
            values |= {
                "compile_seconds": self._compile_seconds,
                "state_bytes": probes.state_bytes(optimizer),
            }
        step = max(epoch + 1, self._offset + self._epochs_done)
        points = [point for name, x in values.items() for point in records.points(name, [x], step)]
        try:
            # A param can't change, so what the run already has stays.
            known = self._store.params(self.run_id) if is_first else self._params
            params = {name: x for name, x in self._params.items() if name not in known}
            tags = (probes.versions() if is_first else {}) | (
                {"diverged": str(diverged).lower()} if is_first or diverged else {}
            )
            self._store.log(self.run_id, points, params, tags)
        except StoreError as error:
            warnings.warn(f"Epoch {epoch + 1} wasn't logged. {error}", stacklevel=2)

    def on_train_end(self, logs: Any = None) -> None:
        if self._abandon and self._abandon.detach():
            _end_quietly(self._store, self.run_id, "FINISHED")


def _end_quietly(store: Store, run: str | None, status: str) -> None:
    try:
        store.end(run, status)
    except StoreError as error:
        warnings.warn(str(error), stacklevel=2)
