"""The machine and the libraries that a trial runs on, which decide its last digits."""

import functools
import importlib.metadata
import platform

import keras

from kopt import backend

_native = importlib.import_module(backend.name)


def name() -> str:
    """The kind of device that training runs on."""
    if backend.name == "tensorflow":
        gpus = _native.config.get_visible_devices("GPU")
        details = _native.config.experimental.get_device_details(gpus[0]) if gpus else {}
        return details.get("device_name", "gpu" if gpus else "cpu")
    if backend.name == "jax":
        return _native.devices()[0].device_kind
    device = keras.ops.zeros(()).device
    return _native.cuda.get_device_name(device) if device.type == "cuda" else device.type


def machine() -> str:
    return f"{backend.name} on {platform.machine()}, {name()}"


def precision() -> object:
    """The backend's own settings for how much it may round."""
    if backend.name == "tensorflow":
        return _native.config.experimental.tensor_float_32_execution_enabled()
    if backend.name == "jax":
        return _native.config.jax_default_matmul_precision, _native.config.jax_enable_x64
    return _native.get_float32_matmul_precision()


@functools.cache
def versions() -> dict[str, str]:
    found = {x: importlib.metadata.version(x) for x in ("keras-kopt", "mlflow", "numpy")}
    found |= {"keras": keras.__version__, "python": platform.python_version()}
    found[backend.name] = _native.__version__
    return {f"version.{package}": version for package, version in found.items()}
