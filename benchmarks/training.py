"""Whole training runs, beside plain Keras.

    python benchmarks/training.py [fit] [trials] [models] [callback] [comparison] [reuse]
        [--data-dir DIR]

The Fashion-MNIST rows read IDX files from --data-dir, or download the data.
`trials` and `models` run on TensorFlow alone.
"""

import argparse
import contextlib
import functools
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kopt.experiments.cli import quiet

quiet.configure()

import keras  # noqa: E402
import numpy as np  # noqa: E402
from keras import layers  # noqa: E402
from kopt.experiments import Problem, TrackingCallback, compare, problems  # noqa: E402
from kopt.experiments.contenders.contender import line_up  # noqa: E402
from kopt.experiments.problems import models as built_in  # noqa: E402
from kopt.experiments.protocol.racing import SCREENING_SEED  # noqa: E402
from kopt.experiments.records import Entry, Run, Study, Trial  # noqa: E402
from kopt.experiments.storage.client import Client  # noqa: E402
from kopt.experiments.storage.runs import MlflowStorage  # noqa: E402
from kopt.experiments.training.trainer import Trainer  # noqa: E402
from timing import clock, machine, race, report  # noqa: E402

import kopt  # noqa: E402

RNG = np.random.default_rng(0)


def steady(data: Any, batch_size: int) -> Any:
    """Batches without tf.data's autotuner, whose shutdown can double a short epoch's time."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    return tf.data.Dataset.from_tensor_slices(data).batch(batch_size).cache().with_options(options)


def new_model(problem: Problem) -> keras.Model:
    model = problem.build_model()
    model.compile(keras.optimizers.Adam(), model.loss, metrics=["accuracy"])
    return model


def plain_fit(problem: Problem) -> None:
    options = {"epochs": problem.epochs, "batch_size": problem.batch_size, "verbose": 0}
    new_model(problem).fit(*problem.train.data, validation_data=problem.validation.data, **options)


def one_more_trial(problem: Problem) -> Callable[[], object]:
    """A trial as `compare` runs it, at a new rate, with its logging."""
    trainer, store, numbers = Trainer(problem), Client(), itertools.count()
    (contender,) = line_up(problem, "adam", None, "constant", problem.epochs)
    entry, study = (
        Entry("", "adam", "adam", 0, ""),
        Study("", "", problem.epochs, 1, 1, [""], None, ""),
    )
    storage = MlflowStorage(store, store.experiment("benchmark"), study, "")

    def run() -> None:
        trial = Trial("tune", SCREENING_SEED, {"learning_rate": 1e-3 + 1e-6 * next(numbers)})
        result = trainer.run(contender, trial)
        assert not result.error and not result.diverged
        storage.add(Run("", entry, trial, result, contender.code(trial.tuned)))

    return run


def epoch(model: keras.Model, optimizer: Any, batches: int, **options: Any) -> Callable[[], object]:
    """`fit` on random batches of 32."""
    model.compile(optimizer, model.loss)
    rows = 32 * batches
    data = RNG.standard_normal((rows, 784), "float32"), RNG.integers(10, size=rows)
    given = (steady(data, 32),) if keras.backend.backend() == "tensorflow" else data
    return functools.partial(model.fit, *given, shuffle=False, verbose=0, **options)


def fit(_: Any) -> None:
    for title, widths in {"wide": (1900, 1850), "deep": range(16, 96, 4)}.items():
        for name in ("Adam", "SGD"):
            rivals = {
                label: epoch(built_in.mlp(784, widths, 10), getattr(home, name)(), 60)
                for label, home in (("kopt", kopt), ("Keras", keras.optimizers))
            }
            report(f"An epoch of 60 batches with {name}: a {title} MLP", race(rivals, 7, 0.3))


def trials(arguments: Any) -> None:
    """Each as a user's own `Problem`: a builder and arrays."""
    for name, examples, batch_size, epochs in [
        ("digits", 2000, 32, 20),
        ("fashion-mlp", 6400, 64, 3),
        ("fashion-cnn", 6400, 64, 2),
    ]:
        source = problems.load(name, arguments.data_dir if name != "digits" else None)
        splits = [
            split.map(lambda x, n=n: x[:n])
            for split, n in [(source.train, examples), (source.validation, 1000)]
        ]
        problem = Problem(
            source.build_model, *splits, splits[1], epochs=epochs, batch_size=batch_size
        )
        rivals = {
            "kopt": one_more_trial(problem),
            "new model and fit": functools.partial(plain_fit, problem),
        }
        report(
            f"One more trial: {name}, {problem.train.examples} examples, {epochs} epochs",
            race(rivals, 3, 0.5),
        )


def models(_: Any) -> None:
    """Against a `fit` that has compiled already, which is the harder rival."""
    bodies: dict[str, Callable[[Any], Any]] = {
        "dense": lambda x: layers.Dense(512, "relu")(
            layers.Dense(512, "relu")(layers.Flatten()(x))
        ),
        "convolutional": lambda x: layers.Flatten()(
            layers.Conv1D(32, 3)(layers.Conv1D(64, 3, activation="relu")(x))
        ),
        "recurrent": lambda x: layers.LSTM(64)(x),
        "attention": lambda x: layers.GlobalAveragePooling1D()(
            layers.MultiHeadAttention(4, 16)(x, x)
        ),
    }
    data = RNG.standard_normal((3000, 32, 32), "float32"), RNG.integers(10, size=3000)
    for name, body in bodies.items():

        def build(body: Any = body) -> keras.Model:
            inputs = keras.Input((32, 32))
            return built_in.compiled(inputs, body(inputs), 10)

        problem = Problem(build, data, epochs=2, batch_size=64)
        train, validation = (
            steady(split.data, 64) for split in (problem.train, problem.validation)
        )
        again = functools.partial(
            new_model(problem).fit,
            train,
            validation_data=validation,
            epochs=2,
            shuffle=False,
            verbose=0,
        )
        rivals = {"kopt": one_more_trial(problem), "fit, compiled already": again}
        report(f"A logged trial of 2 epochs: {name}", race(rivals, 3))


def callback(_: Any) -> None:
    """A whole `fit` of one epoch, so opening and closing the run count too."""
    batches = 600 if keras.backend.backend() == "torch" else 1800
    rivals = {
        name: epoch(built_in.mlp(784, (128,), 10), keras.optimizers.Adam(), batches, callbacks=x)
        for name, x in {"kopt": [TrackingCallback()], "without the callback": []}.items()
    }
    report(f"An epoch with TrackingCallback: MLP 784-128-10, {batches} batches", race(rivals, 11))


def comparison(_: Any) -> None:
    """Each once, with start-up and the report."""

    def seconds(*command: str) -> float:
        program = [sys.executable, "-c", "import kopt_launcher; kopt_launcher.main()", *command]
        run = functools.partial(subprocess.run, program, check=True)
        return clock(lambda: print(run(capture_output=True, text=True).stderr.splitlines()[-1:]))

    print(f"kopt list: {seconds('list'):.1f} s")
    ours = seconds("compare")
    print(f"kopt compare: {ours:.0f} s; again, all reused: {seconds('compare'):.1f} s", flush=True)
    print(f"--jobs 1: {seconds('compare', '--jobs=1', '--fresh'):.0f} s")


def reuse(_: Any) -> None:
    """A finished comparison again, before and after the store has got many runs of its inputs."""
    study = functools.partial(compare, "linear", epochs=1, seeds=2, jobs=1, verbose=False)
    again = functools.partial(study, ["sgd", "adam"])
    before = race({"": again}, 5)[""]
    for optimizer in ("sgd", "adam", "adagrad"):
        study(optimizer, trials=2000)
    print(f"All reused: {before}; beside 6,000 more runs: {race({'': again}, 5)['']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        default=["comparison", "reuse", "fit", "trials", "models", "callback"],
    )
    parser.add_argument("--data-dir", type=lambda text: Path(text).absolute())
    arguments = parser.parse_args()
    print(f"{machine()}; Keras {keras.__version__} on {keras.backend.backend()}")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for section in arguments.sections:
            globals()[section](arguments)
