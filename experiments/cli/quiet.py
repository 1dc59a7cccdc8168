"""Keeping the noise of TensorFlow, MLflow and users' models out of the terminal."""

import contextlib
import gc
import importlib.util
import os
import sys
from collections.abc import Iterator

from ..storage import failures


def configure() -> None:
    """Quiet the libraries in kopt's commands. A variable that the user has set is left alone."""
    defaults = {
        **failures.PRIVATE,
        # MLflow logs a traceback for each error that it goes on to raise.
        "MLFLOW_LOGGING_LEVEL": "CRITICAL",
        "TF_CPP_MIN_LOG_LEVEL": "3",
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


@contextlib.contextmanager
def native_stderr_hidden() -> Iterator[None]:
    """TensorFlow's C++ code writes some lines before it reads its log level."""
    sys.stderr.flush()
    original = os.dup(2)
    with open(os.devnull, "w") as sink:  # noqa: PTH123
        os.dup2(sink.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


def start_keras() -> None:
    with native_stderr_hidden():
        import keras

        if keras.backend.backend() == "tensorflow":
            from ..training.runners.tensorflow import start

            start.announce()
        elif importlib.util.find_spec("tensorflow"):
            # Keras imports it anyway, whenever it writes a config or makes a symbolic tensor.
            with contextlib.suppress(ImportError):
                importlib.import_module("tensorflow")
        # A user's file may load a model that was saved with a kopt optimizer.
        importlib.import_module("kopt._api")
    # Otherwise each full garbage collection walks the million objects that the import made.
    gc.freeze()


@contextlib.contextmanager
def stdout_reserved(as_json: bool) -> Iterator[None]:
    """Send what the user's model prints to stderr, also from native code."""
    if not as_json:
        yield
        return
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
