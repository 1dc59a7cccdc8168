"""The runner that calls the model's own `fit`, on any backend."""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from kopt import backend
from kopt.backend.keras_internals import call_counter
from kopt.integration.averaging import AveragedWeights

from ...contenders.contender import Contender
from ...errors import KoptError, describe
from ...problems.callbacks import Callback
from ...problems.splits import Arrays, as_fit_gives
from ...problems.streams import Split, Stream, is_tf_data
from ...records import Identity, Trial
from ...seeding import seed_all
from .. import configs
from ..backend import operations
from ..backend.keras_internals import new_train_function
from ..metrics import numbers
from ..shared_model import SharedModel, StandInOptimizer, preprocesses
from . import changes
from .fit_inputs import Batches, Meter, Shuffler, StopAfter
from .program import Program, Row
from .recorder import check_reports_loss
from .runner import Runner


@contextlib.contextmanager
def _no_retracing_warnings() -> Iterator[None]:
    """Each contender has its own step, which TensorFlow mistakes for one that retraces."""

    def is_other(record: logging.LogRecord) -> bool:
        return "triggered tf.function retracing" not in record.getMessage()

    logging.getLogger("tensorflow").addFilter(is_other)
    try:
        yield
    finally:
        logging.getLogger("tensorflow").removeFilter(is_other)


def _compiled_as(model: keras.Model) -> str:
    if model.jit_compile and not model.run_eagerly:
        return "torch.compile" if backend.name == "torch" else "xla"
    return "graph" if backend.name == "tensorflow" and not model.run_eagerly else "eager"


def _takes_tf_data(model: keras.Model) -> bool:
    """A KerasHub task preprocesses in `tf.data` on every backend, and takes no `PyDataset`."""
    return backend.name == "tensorflow" or preprocesses(model)


class FitProgram(Program):
    def __init__(self, shared: SharedModel, contender: Contender, trial: Trial) -> None:
        super().__init__(shared, contender, trial)
        self.compiled_as = _compiled_as(self.model)
        adapt = (lambda batch: batch) if isinstance(self.split, Stream) else as_fit_gives
        self._step = self.probe.around(new_train_function(self.model, adapt))
        self._warm_up()

    def _warm_up(self) -> None:
        """Compile by running on next to nothing, so that no epoch's time includes it."""
        # What TensorFlow seeds while it traces must not depend on which trial came first.
        seed_all(0)
        self.fit(x=self._few_batches())
        if not int(ops.convert_to_numpy(call_counter(self.inner))) and not self.shared.loss_scaling:
            raise self.shared.never_applied()

    def _few_batches(self) -> Any:
        """A whole batch and a short one, or a stream's first."""
        split, size = self.split, self.contender.batch_size
        if isinstance(split, Stream):
            if is_tf_data(dataset := split.open()):
                return dataset.take(1)
            split, size = Arrays(split.first_batch(), "train"), "full"
        size = split.batch_length(size)
        return Batches(split, size, np.arange(size + split.examples % size))

    @_no_retracing_warnings()
    def fit(self, x: Any, **arguments: Any) -> None:
        self.model.train_function = self._step
        if isinstance(x, Batches) and _takes_tf_data(self.model):
            from .tensorflow import datasets

            x = datasets.of_batches(x)
        self.model.fit(x, **arguments, shuffle=False, verbose=0)


class FitRunner(Runner):
    name, program_kind = "fit", FitProgram

    def __init__(self, shared: SharedModel) -> None:
        super().__init__(shared)
        train, rows = shared.problem.train, 2 * shared.replicas
        if isinstance(train, Stream):
            sample = keras.tree.map_structure(_as_array, train.first_batch())
        else:
            sample = train.rows(slice(rows))
        first = operations.copies(self.variables)
        shared.use(StandInOptimizer(self.model))
        try:
            # It builds the model's loss and metrics.
            (logs,) = self._batch_logs(sample, keras.tree.flatten(sample)[0].shape[0])
        except Exception as error:
            raise self._explained(error, sample) from error
        if shared.others and "loss" not in logs:
            raise shared.never_applied()
        check_reports_loss(logs)
        tracked = numbers(self.model.get_metrics_result()).get("loss", math.nan)
        self._tracks_loss = math.isclose(tracked, logs["loss"], rel_tol=1e-5)
        if not self._tracks_loss:
            # Otherwise Keras wouldn't show the loss of every batch.
            self.model.steps_per_execution, self.model.test_function = 1, None
        self.model.reset_metrics()
        self._first_metrics = operations.copies(self.model.metrics_variables)
        self.load(first)
        self._identity = configs.of_model(self.model, shared.others.values())
        self._changes = changes.Changes(shared, self._identity)

    def _explained(self, error: Exception, sample: Any) -> KoptError:
        """The data are blamed only if the plainest call fails too."""
        if self.shared.others:
            return self.shared.never_applied(f" As it is, it fails with {describe(error)}")
        try:
            self.model.evaluate(*keras.utils.unpack_x_y_sample_weight(sample)[:2], verbose=0)
        except Exception as own:
            return KoptError(f"The model can't be trained on this data. {describe(own)}")
        return KoptError(
            "kopt can't run this model, though its `evaluate` works on the data. kopt also passes "
            f"`batch_size`, `sample_weight`, `callbacks` and `return_dict`. {describe(error)}"
        )

    def identity(self) -> Identity:
        return self._identity

    def needs_new_model(self) -> bool:
        return self._changes.are_possible()

    def load(self, values: list[Any]) -> None:
        # A metric may keep something through a reset.
        variables = self.variables + self.model.metrics_variables
        for variable, value in zip(variables, values + self._first_metrics, strict=True):
            # JAX's `fit` overwrites the arrays that it is given.
            variable.assign(ops.copy(value))
        self.model.reset_metrics()

    @_no_retracing_warnings()
    def _evaluate(self, data: Any, batch_size: int | None, **options: Any) -> Any:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        return self.model.evaluate(
            x, y, batch_size=batch_size, sample_weight=weights, verbose=0, **options
        )

    def _batch_logs(self, data: Any, batch_size: int | None, **options: Any) -> list[Row]:
        """What the step reports for each batch, where `evaluate` may return the metrics."""
        rows: dict[int, Row] = {}
        listener = keras.callbacks.LambdaCallback()
        listener.on_test_batch_end = lambda batch, logs=None: rows.update({batch: numbers(logs)})
        self._evaluate(data, batch_size, callbacks=[listener], **options)
        return [rows[batch] for batch in sorted(rows)]

    def _batch_size(self, split: Arrays, wanted: int) -> int:
        """Keras fails if replicas get unequal shares of the first batch."""
        size = min(wanted, split.examples)
        return size - size % self.shared.replicas or size

    def _for_evaluation(self, split: Split, batch_size: int) -> tuple[Any, int | None]:
        """A dataset; or else arrays, with their batch size."""
        if isinstance(split, Stream):
            return split.open(), None
        size = self._batch_size(split, batch_size)
        if _takes_tf_data(self.model):
            from .tensorflow import datasets

            return datasets.in_order(split, size), None
        return split.data, size

    def evaluate(self, split: Split, batch_size: int) -> Row:
        if not self._tracks_loss:
            return self._mean_over_batches(split, batch_size)
        data, size = self._for_evaluation(split, batch_size)
        return numbers(self._evaluate(data, size, return_dict=True, **_limit(split)))

    def _mean_over_batches(self, split: Split, batch_size: int) -> Row:
        """For a step that reports each batch's own loss, of which `evaluate` takes no mean."""
        rows = self._batch_logs(*self._for_evaluation(split, batch_size), **_limit(split))
        if isinstance(split, Stream):
            sizes = split.batch_lengths
        else:
            size = self._batch_size(split, batch_size)
            sizes = [min(size, split.examples - x) for x in range(0, split.examples, size)]
        means = {name: np.average([x[name] for x in rows], weights=sizes) for name in rows[0]}
        # A metric that the model tracks, such as AUC, is no mean over batches.
        tracked = numbers(self.model.get_metrics_result())
        return numbers(
            means | {name: tracked[name] for name in means.keys() & tracked.keys() - {"loss"}}
        )

    def fit(self, program: Program, watched: Split | None, callbacks: list[Callback]) -> None:
        assert isinstance(program, FitProgram)
        split, seed, arguments = program.split, program.seed, dict[str, Any]()
        seed_all(seed)
        callbacks = [Meter(program), *callbacks]
        # Batch normalization needs the preprocessed batches, which only `fit` itself has.
        if not preprocesses(self.model):
            callbacks += self._averaging(program, AveragedWeights())
        if isinstance(split, Stream):
            dataset = split.open(seed)
            arguments = {"x": dataset, "class_weight": split.class_weight}
            if is_tf_data(dataset):
                # With a seed, TensorFlow would draw the same noise for each new iterator.
                arguments["x"] = dataset.repeat()
            if is_tf_data(dataset) or split.is_cut:
                arguments["steps_per_epoch"] = program.batches
        else:
            arguments["x"] = Batches(split, program.batch_length, np.arange(split.examples))
            callbacks.insert(0, Shuffler(arguments["x"], split.epochs(seed)))
        if watched:
            data, size = self._for_evaluation(watched, program.evaluation_batch_size)
            arguments |= {"validation_data": data, "validation_batch_size": size}
        if program.steps % program.batches:
            callbacks.append(StopAfter(program.steps))
        program.fit(**arguments, epochs=len(program.epoch_lengths), callbacks=callbacks)


def _limit(split: Split) -> dict[str, int]:
    """What keeps `evaluate` to the first epoch of a stream that may be endless."""
    is_cut = isinstance(split, Stream) and split.is_cut
    return {"steps": split.batch_count("stream")} if is_cut else {}


def _as_array(x: Any) -> Any:
    return x.numpy() if hasattr(x, "numpy") and not hasattr(x, "values") else x
