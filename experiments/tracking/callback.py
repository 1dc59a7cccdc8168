"""Logging a user's own `fit` to MLflow."""

import math
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from kopt import backend
from kopt.integration.wrappers import inner_optimizer

from ..contenders.specs import OptimizerSpec, settings_of
from ..records import has_diverged, metric_name
from ..storage import client, codec
from ..training import probes
from ..training.backend import devices, operations
from ..training.backend.keras_internals import new_train_function
from .outbox import Outbox

_TOTALS = ("examples", "updates", "train_seconds")
_SMALL_MODEL = 10**6


class _Listener(probes.GradientProbe):
    """The model's step, compiled anew so that it tells the gradient's norm and the batch's size.

    Asking at each step whether that is due would slow a small model down. So there, only an epoch's
    first call goes to the new step. A large model is spared from compiling two.
    """

    def __init__(self, model: keras.Model, batches: int) -> None:
        self.takes_turns = sum(math.prod(v.shape) for v in model.weights) < _SMALL_MODEL
        super().__init__(
            model.optimizer, model.steps_per_execution if self.takes_turns else batches
        )
        self.original, self.is_next, self._batches = model.train_function, True, batches
        self._send_size, self._read_size = operations.side_channel()
        self._longest = 0
        self._step = self.around(new_train_function(model, self._count))

    def __call__(self, *arguments: Any) -> Any:
        if not self.is_next:
            return self.original(*arguments)
        self.is_next = not self.takes_turns
        return self._step(*arguments)

    def suits(self, model: keras.Model, batches: int) -> bool:
        """Whether a later `fit` can use it as it is."""
        is_same = model.train_function is self.original and model.optimizer is self._outer
        return is_same and batches == self._batches and bool(self._is_due())

    def batch_size(self) -> float:
        return self._longest or float(self._read_size())

    def _count(self, batch: Any) -> Any:
        first = next(x for x in keras.tree.flatten(batch) if x is not None)
        if backend.name == "jax":
            # JAX traces each length anew, and shows the optimizer's count only inside `apply`.
            self._longest = max(self._longest, first.shape[0])
        else:
            operations.once_for_replicas(
                self._note_size, [ops.cast(ops.shape(first)[0], "float32")]
            )
        return batch

    def _note_size(self, sizes: Callable[[], list[Any]]) -> None:
        self._when_due(lambda: self._send_size(*sizes()))


class TrackingCallback(keras.callbacks.Callback):
    """Logs what `compare` logs, for any Keras optimizer on any backend.

    It writes into the active MLflow run, or that of `MLFLOW_RUN_ID`, or else into a new one.

    Args:
        experiment: A new run goes to `kopt/<experiment>`. By default, it goes to
            `MLFLOW_EXPERIMENT_NAME`, or else to `kopt/fit`.
        tracking_uri: MLflow's default store by default.
        seed: Logged as a param, since Keras doesn't say which seed was set.
    """

    def __init__(
        self,
        experiment: str | None = None,
        tracking_uri: str | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.experiment, self.tracking_uri, self.seed = experiment, tracking_uri, seed
        self.run_id: str | None = None
        self._close: Any = None
        self._listener: _Listener
        self._epoch_start: float | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        model, optimizer = self.model, inner_optimizer(self.model.optimizer)
        label = OptimizerSpec(type(optimizer)).label
        self._params = settings_of(optimizer) | {"optimizer": label, "contender": label}
        self._params |= {"epochs": self.params["epochs"], "seed": self.seed}
        self._compile_seconds: float | None = None
        self._is_first_epoch, self._calls = True, 0
        self._open_run(label)
        # After a `fit` that raised, the model still has the last listener.
        if isinstance(model.train_function, _Listener):
            model.train_function = model.train_function.original
        period = self.params.get("steps") or 100
        if not (hasattr(self, "_listener") and self._listener.suits(model, period)):
            self._listener = _Listener(model, period)
        model.train_function = self._listener

    def _open_run(self, name: str) -> None:
        if self._close:
            self._close()
        store = client.Client(self.tracking_uri)
        active = None if self.tracking_uri else client.active_run()
        self._step, self._totals, self._known = 0, dict.fromkeys(_TOTALS, 0.0), set()
        self._updates, self._skips_validation = 0.0, bool(active and client.autologs_validation())
        if active:
            # A later `fit` in the same run carries its curves on. A param can't change.
            logged = store.data(active)
            self._step = max(store.history(active, "train_loss"), default=0)
            self._known = set(logged.params)
            self._totals = {name: logged.metrics.get(name, 0.0) for name in _TOTALS}
            if "updates" in logged.metrics:
                self._updates = _number(self.model.optimizer.iterations)
        chosen = None if self.experiment or active else store.chosen_experiment()
        run = active or store.start(store.experiment(self.experiment or "fit", chosen), name, {})
        self.run_id, self._outbox, self._owns_run = run, Outbox(store, run), not active
        # Keras tells a callback nothing when `fit` raises.
        self._close = weakref.finalize(self, self._outbox.close, None if active else "KILLED")

    def _weights(self) -> Iterator[np.ndarray]:
        return (
            ops.convert_to_numpy(ops.cast(w, "float32")) for w in self.model.trainable_variables
        )

    def _lap(self) -> float:
        start, self._epoch_start = self._epoch_start or 0.0, time.perf_counter()
        return self._epoch_start - start

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._before, self._listener.is_next = list(self._weights()), True
        self._lap()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._compile_seconds is None:
            # Each step compiles in its first call.
            if self._calls > self._listener.takes_turns:
                self._compile_seconds = self._lap()
            self._calls += 1

    def _stop_the_clock(self) -> None:
        if self._epoch_start is not None:
            if self._compile_seconds is None:
                # A very short epoch has had no further call to mark the end of compiling.
                self._compile_seconds = self._lap()
            self._totals["train_seconds"] += self._lap()
            # Keras weights the loss by the examples in each batch, so its count is theirs.
            counts = (getattr(m, "count", 0) for m in self.model.metrics if m.name == "loss")
            self._totals["examples"] += max(map(_number, counts), default=0)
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
        updates, self._updates = self._updates, _number(optimizer.iterations)
        self._totals["updates"] += self._updates - updates
        values |= self._totals
        values |= {"update_norm": math.hypot(*moves), "grad_norm": self._listener.read()}
        if hasattr(optimizer, "learning_rate"):
            values["learning_rate"] = _number(optimizer.learning_rate)
        if self._is_first_epoch:
            values["compile_seconds"] = self._compile_seconds or 0.0
            values["state_bytes"] = probes.bytes_of(optimizer.variables)
        return values

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._stop_the_clock()
        self._step = max(self._step, epoch) + 1
        values, params, tags = self._measure(logs), {}, {}
        if (diverged := has_diverged(values)) or self._is_first_epoch:
            tags["diverged"] = str(diverged).lower()
        if self._is_first_epoch:
            if math.isfinite(size := self._listener.batch_size()):
                self._params["batch_size"] = int(size)
            params = {name: x for name, x in self._params.items() if name not in self._known}
            tags |= devices.versions()
        if self._skips_validation:
            values = {name: x for name, x in values.items() if not name.startswith("val_")}
        named = {metric_name(name): x for name, x in values.items()}
        points = [p for name, x in named.items() for p in codec.points(name, [x], self._step)]
        self._outbox.add(points, params, tags)
        self._is_first_epoch = False

    def on_train_end(self, logs: Any = None) -> None:
        if self.model.train_function is self._listener:
            self.model.train_function = self._listener.original
        if self._close.detach():
            self._outbox.close("FINISHED" if self._owns_run else None)


def _number(x: Any) -> float:
    return float(ops.convert_to_numpy(x))
