"""Logging a user's own `fit` to MLflow."""

import contextlib
import math
import time
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from kopt.backend import backend
from kopt.wrappers import inner_optimizer

from ..contenders.specs import OptimizerSpec, settings_of
from ..records import has_diverged
from ..training import probes
from . import codec
from .client import Client, active_run
from .interface import StoreError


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
        self._epoch_start: float | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        optimizer = inner_optimizer(self.model.optimizer)
        label = OptimizerSpec(type(optimizer)).label
        self._params = settings_of(optimizer) | {"optimizer": label, "contender": label}
        self._params |= {"epochs": self.params["epochs"], "seed": self.seed}
        self._totals = {"examples": 0.0, "train_seconds": 0.0}
        self._is_first_epoch = True
        self._open_run(label)
        if not hasattr(optimizer.apply, "probe"):
            _listen(optimizer, self.params.get("steps") or 100)
            self.model.make_train_function(force=True)
        self._probe = optimizer.apply.probe

    def _open_run(self, name: str) -> None:
        if self._abandon:
            self._abandon()
        self._store, active = Client(self.tracking_uri), active_run()
        if active and self.tracking_uri is None:
            # A later `fit` in the same run carries its curves on.
            self.run_id, self._step = active, len(self._store.history(active, "train_loss"))
            return
        self._step = 0
        self.run_id = self._store.start(self._store.experiment(self.experiment), name, {})
        # Keras tells a callback nothing when `fit` raises.
        self._abandon = weakref.finalize(self, _end, self._store, self.run_id, "KILLED")

    def _examples_so_far(self) -> int:
        """Keras weights the loss by the examples in each batch, so its count is theirs."""
        counts = (getattr(m, "count", 0) for m in self.model.metrics if m.name == "loss")
        return int(max(map(ops.convert_to_numpy, counts), default=0))

    def _weights(self) -> Iterator[np.ndarray]:
        return (
            ops.convert_to_numpy(ops.cast(w, "float32")) for w in self.model.trainable_variables
        )

    def _lap(self) -> float:
        start, self._epoch_start = self._epoch_start or 0.0, time.perf_counter()
        return self._epoch_start - start

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._before = list(self._weights())
        self._lap()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch > 0 and "batch_size" not in self._params:
            self._params["batch_size"] = self._examples_so_far() // batch
            self._compile_seconds = self._lap()

    def _stop_the_clock(self) -> None:
        if self._epoch_start is not None:
            # An epoch of one batch has had no second batch to mark the end of compiling.
            self.on_train_batch_begin(1)
            self._totals["examples"] += self._examples_so_far()
            self._totals["train_seconds"] += self._lap()
            self._epoch_start = None

    def on_test_begin(self, logs: Any = None) -> None:
        self._stop_the_clock()

    def _measure(self, logs: dict[str, Any]) -> dict[str, float]:
        optimizer = self.model.optimizer
        values = {
            name if name.startswith("val_") else f"train_{name}": x
            for name, x in logs.items()
            if isinstance(x, int | float) and "learning_rate" not in name
        }
        moves = (
            np.linalg.norm(w - old) for w, old in zip(self._weights(), self._before, strict=True)
        )
        values |= self._totals | {"updates": optimizer.iterations}
        values["update_norm"] = math.hypot(*moves)
        if hasattr(optimizer, "learning_rate"):
            values["learning_rate"] = optimizer.learning_rate
        if backend.replica_count() == 1:
            values["grad_norm"] = self._probe.read()
        if self._is_first_epoch:
            values["compile_seconds"] = self._compile_seconds
            values["state_bytes"] = probes.state_bytes(optimizer)
        return {
            k: float(x if isinstance(x, int | float) else ops.convert_to_numpy(x))
            for k, x in values.items()
        }

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._stop_the_clock()
        self._step = max(self._step, epoch) + 1
        values, params = self._measure(logs), {}
        points = [p for name, x in values.items() for p in codec.points(name, [x], self._step)]
        diverged = has_diverged(values)
        tags = {"diverged": str(diverged).lower()} if diverged or self._is_first_epoch else {}
        with _training_goes_on():
            if self._is_first_epoch:
                # A param can't change, so what the run already has stays.
                known = self._store.params(self.run_id)
                params = {name: x for name, x in self._params.items() if name not in known}
                tags |= probes.versions()
            self._store.log(self.run_id, points, params, tags)
            self._is_first_epoch = False

    def on_train_end(self, logs: Any = None) -> None:
        if self._abandon and self._abandon.detach():
            _end(self._store, self.run_id, "FINISHED")


def _listen(optimizer: Any, period: int) -> None:
    """Keras shows a callback no gradients, and a stand-in optimizer would spoil checkpoints.

    So this one optimizer's `apply` is wrapped. It stays so, and a later `fit` needn't compile.
    """
    probe, apply = probes.GradientProbe(optimizer, period), optimizer.apply

    def measure_and_apply(grads: Any, trainable_variables: Any = None) -> Any:
        probe.measure(grads)
        return apply(grads, trainable_variables)

    vars(optimizer)["apply"] = backend.unrecorded(measure_and_apply)
    optimizer.apply.probe = probe


@contextlib.contextmanager
def _training_goes_on() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        warnings.warn(f"Training goes on, but wasn't logged. {error}", stacklevel=2)


def _end(store: Client, run: str | None, status: str) -> None:
    with _training_goes_on():
        store.end(run, status)
