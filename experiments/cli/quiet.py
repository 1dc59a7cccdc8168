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
def _redirected(descriptor: int, target: int) -> Iterator[None]:
    """Unlike `contextlib.redirect_stdout`, this catches what native code writes too."""
    original = os.dup(descriptor)
    os.dup2(target, descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, descriptor)
        os.close(original)


def start_keras() -> None:
    # TensorFlow's C++ code writes some lines before it reads its log level.
    with open(os.devnull, "w") as sink, _redirected(2, sink.fileno()):  # noqa: PTH123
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


def stdout_reserved(as_json: bool) -> contextlib.AbstractContextManager[None]:
    """Send what the user's model prints to stderr."""
    return _redirected(1, 2) if as_json else contextlib.nullcontext()
