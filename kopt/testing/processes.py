"""Properties that need another process: a fresh one, two replicas, or another backend.

Starting a backend takes seconds, so one process serves all the optimizers under test.
"""

import datetime
import functools
import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import keras

from .. import backend
from . import harness
from .fitting import EPOCH
from .harness import BATCH, Subject, Weights, assert_same, fit, train

Job = Callable[[], Weights]
Check = Callable[[], None]


def fresh_process(subjects: Sequence[Subject], folder: Path) -> list[Check]:
    """Uninterrupted = saved as `.keras` and resumed in a fresh process, bit for bit."""
    jobs: list[Job] = []
    expected = []
    for i, make in enumerate(subjects):
        network = make.resumable_model()
        fit(network, EPOCH, epochs=3)
        network.save(folder / f"{i}.keras")
        jobs.append(functools.partial(_resume, folder / f"{i}.keras"))
        expected.append(fit(network))
    (results,) = _run_elsewhere(subjects, jobs, backend.name)
    return _compare({"in a fresh process": results}, expected, exactly=True)


def _resume(path: Path) -> Weights:
    return fit(keras.models.load_model(path))


def replicas(subjects: Sequence[Subject], folder: Path) -> list[Check]:
    """Two replicas = one device, with accumulation, a schedule, clipping and `use_ema`."""
    jobs = [functools.partial(_train_on_two_replicas, make) for make in subjects]
    ranks = enumerate(_run_elsewhere(subjects, jobs, backend.name, replicas=2))
    results = {f"on two replicas, in process {rank}": found for rank, found in ranks}
    return _compare(results, [_train_busily(make) for make in subjects])


def _train_on_two_replicas(make: Subject) -> Weights:
    # Each batch twice, so that two accumulated batches of two examples equal one.
    batches = harness.EXAMPLES.reshape(-1, BATCH, harness.SIZE).repeat(2, 0)
    if backend.name == "torch":
        return _train_in_step(make.resumable_model(), batches)
    if backend.name == "jax":
        replicated = keras.distribution.DataParallel(devices=keras.distribution.list_devices("cpu"))
    else:
        replicated = harness.native().distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with replicated.scope():
        return fit(make.resumable_model(), batches.reshape(-1, harness.SIZE))


def _train_in_step(network: keras.Model, batches: Any) -> Weights:
    """This process's share of each batch, under `DistributedDataParallel`."""
    torch, weights = harness.native(), network.trainable_weights
    replica = torch.nn.parallel.DistributedDataParallel(network)
    for batch in batches:
        replica.zero_grad()
        replica(torch.tensor(batch[[torch.distributed.get_rank()]])).mean().backward()
        network.optimizer.apply([w.value.grad for w in weights], weights)
    network.optimizer.finalize_variable_values(weights)
    return harness.values(weights)


def devices(subjects: Sequence[Subject], folder: Path) -> list[Check]:
    """Variables on two devices = on one, and each variable's state lives with it."""
    harness.needs(
        backend.name == "tensorflow", "only TensorFlow lets each variable have its own device"
    )
    jobs = [functools.partial(_train_on_two_devices, make) for make in subjects]
    (results,) = _run_elsewhere(subjects, jobs, backend.name, replicas=2)
    return _compare({"on two devices": results}, [_train_busily(make) for make in subjects])


def _train_on_two_devices(make: Subject) -> Weights:
    weights, optimizer = harness.variables(), make(**make.busy_settings())
    with harness.native().device("CPU:1"):
        weights[1:3] = harness.variables()[1:3]
    found = train(optimizer, weights, "graph")
    for state in optimizer.variables:
        is_elsewhere = state.name.startswith("embeddings") and "CPU:1" not in state.value.device
        harness.require(not is_elsewhere, f"{state.name} is not with its variable")
    return found


def backends(subjects: Sequence[Subject], folder: Path) -> list[Check]:
    """TensorFlow = JAX = PyTorch, for those that are installed."""
    jobs = [functools.partial(_train_busily, make) for make in subjects]
    results = {
        f"on {name}": _run_elsewhere(subjects, jobs, name)[0]
        for name in ("tensorflow", "jax", "torch")
        if name != backend.name and importlib.util.find_spec(name)
    }
    harness.needs(results, "no other backend is installed")
    return _compare(results, [job() for job in jobs])


def _train_busily(make: Subject) -> Weights:
    return train(make(**make.busy_settings()))


def _compare(results: dict[str, list[Any]], expected: list[Weights], **how: bool) -> list[Check]:
    def check(i: int) -> None:
        for where, found in results.items():
            harness.require(isinstance(found[i], dict), f"{where}: {found[i]}")
            assert_same(where, found[i], expected[i], **how)

    return [functools.partial(check, i) for i in range(len(expected))]


def _run_elsewhere(
    subjects: Sequence[Subject], jobs: Sequence[Job], backend_name: str, replicas: int = 1
) -> list[list[Any]]:
    """For each process, each job's weights or its error as text. PyTorch has one per replica."""
    # Imported here, so that `import kopt` needs nothing but Keras.
    import cloudpickle

    # The other process may be unable to import the file that defines a user's optimizer.
    names = {kind.__module__ for make in subjects for kind in make.kind.__mro__[:-1]}
    for name in names & sys.modules.keys():
        if name.split(".")[0] not in ("kopt", "keras", "tensorflow", "__main__"):
            cloudpickle.register_pickle_by_value(sys.modules[name])
    environment = os.environ | {"KERAS_BACKEND": backend_name}
    if replicas > 1:
        environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(replicas)}
        environment |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
        Path(folder, "jobs").write_bytes(cloudpickle.dumps((subjects, jobs)))

        def run(rank: int) -> list[Any]:
            code = f"from {__name__} import serve; serve({folder!r}, {replicas}, {rank})"
            child = subprocess.run(
                [sys.executable, "-c", code], env=environment, capture_output=True, text=True
            )
            if child.returncode:
                return [f"the process failed: {child.stderr[-2000:]}"] * len(jobs)
            return pickle.loads(Path(folder, str(rank)).read_bytes())

        return list(threads.map(run, range(replicas if backend_name == "torch" else 1)))


def serve(folder: str, replicas: int, rank: int) -> None:
    if backend.name == "tensorflow" and replicas > 1:
        config = harness.native().config
        halves = [config.LogicalDeviceConfiguration()] * replicas
        config.set_logical_device_configuration(config.list_physical_devices("CPU")[0], halves)
    elif backend.name == "torch" and replicas > 1:
        meeting, patience = Path(folder, "meeting").as_uri(), datetime.timedelta(minutes=2)
        harness.native().distributed.init_process_group("gloo", meeting, patience, replicas, rank)
    results: list[Any] = []
    for job in pickle.loads(Path(folder, "jobs").read_bytes())[1]:
        try:
            results.append(job())
        except Exception as error:
            results.append(f"{type(error).__name__}: {error}")
    Path(folder, str(rank)).write_bytes(pickle.dumps(results))
