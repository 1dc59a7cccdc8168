"""Properties that need another process: a fresh one, one with two devices, or another backend.

Starting a backend takes seconds, so one process serves all the optimizers under test.
"""

import functools
import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras

from .. import backend
from . import harness
from .fitting import EPOCH, busy_settings, resumable_model
from .harness import BATCH, Subject, Weights, assert_same, fit, train

Job = Callable[[], Weights]
Check = Callable[[], None]
_DEVICES = ("CPU:0", "CPU:1")


def fresh_process(subjects: Sequence[Subject], folder: Path) -> list[Check]:
    """Uninterrupted = saved as `.keras` and resumed in a fresh process, bit for bit."""
    jobs: list[Job] = []
    expected = []
    for i, make in enumerate(subjects):
        network = resumable_model(make)
        fit(network, EPOCH, epochs=3)
        network.save(folder / f"{i}.keras")
        jobs.append(functools.partial(_resume, folder / f"{i}.keras"))
        expected.append(fit(network))
    results = _run_elsewhere(subjects, jobs, backend.NAME)
    return _compare("in a fresh process", results, expected, exactly=True)


def _resume(path: Path) -> Weights:
    return fit(keras.models.load_model(path))


def replicas(subjects: Sequence[Subject], folder: Path) -> list[Check]:
    """Two replicas = one device, with accumulation, a schedule, clipping and `use_ema`."""
    if backend.NAME == "torch":
        return [lambda: None for _ in subjects]
    jobs = [functools.partial(_fit_on_two_devices, make) for make in subjects]
    results = _run_elsewhere(subjects, jobs, backend.NAME, devices=2)
    return _compare("on two replicas", results, [train(m(**busy_settings(m))) for m in subjects])


def doubled_examples() -> Any:
    """Each batch twice, so that two accumulated batches of two examples equal one."""
    return harness.EXAMPLES.reshape(-1, BATCH, harness.SIZE).repeat(2, 0).reshape(-1, harness.SIZE)


def _fit_on_two_devices(make: Subject) -> Weights:
    if backend.NAME == "jax":
        scope = keras.distribution.DataParallel(
            devices=keras.distribution.list_devices("cpu")
        ).scope()
    else:
        scope = harness.native().distribute.MirroredStrategy(_DEVICES).scope()
    with scope:
        return fit(resumable_model(make), doubled_examples())


def backends(subjects: Sequence[Subject], folder: Path) -> list[Check]:
    """TensorFlow = JAX = PyTorch, for those that are installed."""
    jobs = [functools.partial(_train_busily, make) for make in subjects]
    expected = [job() for job in jobs]
    per_backend = [
        _compare(f"on {name}", _run_elsewhere(subjects, jobs, name), expected)
        for name in ("tensorflow", "jax", "torch")
        if name != backend.NAME and importlib.util.find_spec(name)
    ]

    def check(i: int) -> None:
        for checks in per_backend:
            checks[i]()

    return [functools.partial(check, i) for i in range(len(subjects))]


def _train_busily(make: Subject) -> Weights:
    return train(make(**busy_settings(make)))


def _compare(what: str, results: list[Any], expected: list[Weights], **how: bool) -> list[Check]:
    def check(result: Any, wanted: Weights) -> None:
        harness.require(isinstance(result, dict), f"{what}: {result}")
        assert_same(what, result, wanted, **how)

    return [functools.partial(check, *pair) for pair in zip(results, expected, strict=True)]


def _run_elsewhere(
    subjects: Sequence[Subject], jobs: Sequence[Job], backend_name: str, devices: int = 1
) -> list[Any]:
    """Each job's weights, or its error as text."""
    # Imported here, so that `import kopt` needs nothing but Keras.
    import cloudpickle

    # The other process may be unable to import the file that defines a user's optimizer.
    names = {kind.__module__ for make in subjects for kind in make.kind.__mro__[:-1]}
    for name in names & sys.modules.keys():
        if name.split(".")[0] not in ("kopt", "keras", "tensorflow", "__main__"):
            cloudpickle.register_pickle_by_value(sys.modules[name])
    environment = os.environ | {"KERAS_BACKEND": backend_name}
    if devices > 1:
        environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder) / "jobs.pickle"
        exchange.write_bytes(cloudpickle.dumps((subjects, jobs)))
        code = f"from {__name__} import serve; serve({str(exchange)!r}, {devices})"
        child = subprocess.run(
            [sys.executable, "-c", code], env=environment, capture_output=True, text=True
        )
        if child.returncode:
            return [f"the process failed: {child.stderr[-2000:]}"] * len(jobs)
        return pickle.loads(exchange.read_bytes())


def serve(exchange: str, devices: int) -> None:
    if backend.NAME == "tensorflow" and devices > 1:
        config = harness.native().config
        halves = [config.LogicalDeviceConfiguration()] * devices
        config.set_logical_device_configuration(config.list_physical_devices("CPU")[0], halves)
    results: list[Any] = []
    for job in pickle.loads(Path(exchange).read_bytes())[1]:
        try:
            results.append(job())
        except Exception as error:
            results.append(f"{type(error).__name__}: {error}")
    Path(exchange).write_bytes(pickle.dumps(results))
