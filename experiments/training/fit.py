"""The runner that calls the model's own `fit`, on any backend."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from kopt.backend.keras_internals import call_counter
from kopt.backend.keras_models import new_train_function

from ..contenders.contender import Contender
from ..problems.callbacks import Callback
from ..problems.splits import Arrays, as_fit_gives
from ..problems.streams import is_tf_data
from ..records import Trial
from ..seeding import seed_all
from . import contents
from .recorder import check_reports_loss
from .runner import Runner
from .setup import Setup, Watcher
from .training import Row, Training


class _Batches(keras.utils.PyDataset):
    """Arrays, in the order that every runner gives them."""

    def __init__(self, split: Arrays, size: int, order: np.ndarray) -> None:
        super().__init__()
        self._split, self._size, self.order = split, size, order

    def __len__(self) -> int:
        return math.ceil(len(self.order) / self._size)

    def __getitem__(self, index: int) -> Any:
        rows = self.order[index * self._size : (index + 1) * self._size]
        return self._split.map(lambda x: x[rows])


class _Shuffler(keras.callbacks.Callback):
    """A dataset's own hooks wouldn't do, since Keras also calls them outside of epochs."""

    def __init__(self, batches: _Batches, orders: Iterator[np.ndarray]) -> None:
        super().__init__()
        self._batches, self._orders = batches, orders

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._batches.order = next(self._orders)


class _Meter(keras.callbacks.Callback):
    def __init__(self, training: Training) -> None:
        super().__init__()
        self._training = training

    def _note_weights(self) -> None:
        self._before = [ops.copy(ops.stop_gradient(v)) for v in self.model.trainable_variables]

    def on_train_begin(self, logs: Any = None) -> None:
        self._note_weights()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        found = self._training.progress(self._before)
        numbers = {name: float(ops.convert_to_numpy(x)) for name, x in found.items()}
        self._training.measured = numbers | {"grad_norm": self._training.probe.read()}
        self._note_weights()


class FitTraining(Training):
    def __init__(self, setup: Setup, contender: Contender, trial: Trial, split: Any) -> None:
        super().__init__(setup, contender, trial, split)
        model = self.model
        is_eager = model.run_eagerly or (keras.backend.backend() != "tensorflow")
        self.compiled_as = "eager" if is_eager else "graph"
        if model.jit_compile and not model.run_eagerly:
            self.compiled_as = "torch.compile" if keras.backend.backend() == "torch" else "xla"
        adapt = (lambda batch: batch) if split.is_stream else as_fit_gives
        self._step = self.probe.around(new_train_function(model, adapt))
        self._warm_up()

    def _warm_up(self) -> None:
        """Compile by running on next to nothing, so that no epoch's time includes it."""
        # What TensorFlow seeds while it traces must not depend on which trial came first.
        seed_all(0)
        self.fit(x=self._few_batches())
        if not int(ops.convert_to_numpy(call_counter(self.inner))) and not self.setup.loss_scaling:
            raise self.setup.never_applied()

    def _few_batches(self) -> Any:
        """One of each length that an epoch has, where that is known."""
        split, size = self.split, self.contender.batch_size
        if split.is_stream:
            if is_tf_data(dataset := split.open()):
                return dataset.take(1)
            split, size = Arrays(split.first_batch(), "train"), "full"
        size = split.batch_length(size)
        return _Batches(split, size, np.arange(size + split.examples % size))

    def fit(self, **arguments: Any) -> None:
        self.model.train_function = self._step
        self.model.fit(**arguments, shuffle=False, verbose=0)


class FitRunner(Runner):
    name = "fit"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        train, rows = setup.problem.train, 2 * setup.replicas
        sample = train.first_batch() if train.is_stream else train.map(lambda x: x[:rows])
        first = [ops.copy(ops.stop_gradient(v)) for v in self.variables]
        setup.use(Watcher(self.model))
        try:
            # It builds the model's loss and metrics.
            logs = self._test(sample, train.is_stream)
        except Exception as error:
            raise setup.untrainable(error) from error
        if setup.others and "loss" not in logs:
            raise setup.never_applied()
        check_reports_loss(logs)
        tracked = self.model.get_metrics_result().get("loss", math.nan)
        self._tracks_loss = math.isclose(float(tracked), logs["loss"], rel_tol=1e-5)
        self.load(first)
        self._as_built = self._contents()

    def _contents(self) -> str | None:
        self.model.reset_metrics()
        return contents.of(self.model, self.variables, self.setup.others.values())

    def describe_steps(self) -> Any:
        return self._as_built

    def is_spent(self) -> bool:
        return self._as_built is None or self._contents() != self._as_built

    def _compile(self, contender: Contender, trial: Trial, split: Any) -> FitTraining:
        return FitTraining(self.setup, contender, trial, split)

    def _test(self, batch: Any, is_streamed: bool) -> dict[str, Any]:
        """What the step itself reports, where `evaluate` may return the metrics' results."""
        if is_streamed:
            batch = keras.tree.map_structure(_as_array, batch)
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        size = keras.tree.flatten(x)[0].shape[0]
        reported: dict[str, Any] = {}
        listener = keras.callbacks.LambdaCallback()
        listener.on_test_batch_end = lambda batch, logs=None: reported.update(logs)
        self.model.evaluate(x, y, size, 0, weights, callbacks=[listener])
        return reported

    def _batch_size(self, split: Arrays) -> int:
        """Keras fails if replicas get unequal shares of the first batch."""
        size, replicas = min(split.evaluation_batch_size, split.examples), self.setup.replicas
        return size - size % replicas or size

    def evaluate(self, split: Any) -> Row:
        if not self._tracks_loss:
            return self._mean_over_batches(split)
        if split.is_stream:
            data = {"x": split.open()}
        else:
            data = dict(zip(("x", "y", "sample_weight"), split.data, strict=False))
            data["batch_size"] = self._batch_size(split)
        return _numbers(self.model.evaluate(**data, verbose=0, return_dict=True))

    def _mean_over_batches(self, split: Any) -> Row:
        """For a step that reports each batch's own loss, of which `evaluate` takes no mean."""
        if split.is_stream:
            batches = list(split.one_pass(split.open()))
        else:
            whole = _Batches(split, self._batch_size(split), np.arange(split.examples))
            batches = [whole[i] for i in range(len(whole))]
        rows = [_numbers(self._test(batch, split.is_stream)) for batch in batches]
        sizes = [keras.tree.flatten(batch)[0].shape[0] for batch in batches]
        return {name: float(np.average([x[name] for x in rows], weights=sizes)) for name in rows[0]}

    def fit(self, training: Training, seed: int, watched: Any, callbacks: list[Callback]) -> None:
        assert isinstance(training, FitTraining)
        split, arguments = training.split, dict[str, Any]()
        seed_all(seed)
        callbacks = [_Meter(training), *callbacks, *self._averaging(training)]
        if split.is_stream:
            dataset = split.open(seed)
            arguments = {"x": dataset, "class_weight": split.class_weight}
            if is_tf_data(dataset):
                # With a seed, TensorFlow would draw the same noise for each new iterator.
                arguments |= {"x": dataset.repeat(), "steps_per_epoch": training.batches}
        else:
            size = split.batch_length(training.contender.batch_size)
            arguments["x"] = _Batches(split, size, np.arange(split.examples))
            callbacks.insert(0, _Shuffler(arguments["x"], split.orders(seed)))
        if watched and watched.is_stream:
            arguments["validation_data"] = watched.open()
        elif watched:
            arguments["validation_data"] = watched.data
            arguments["validation_batch_size"] = self._batch_size(watched)
        training.fit(**arguments, epochs=training.contender.epochs, callbacks=callbacks)


def _as_array(x: Any) -> Any:
    return x.numpy() if hasattr(x, "numpy") and not hasattr(x, "values") else x


def _numbers(logs: dict[str, Any]) -> Row:
    return {name: float(x) for name, x in logs.items() if np.ndim(x) == 0}
