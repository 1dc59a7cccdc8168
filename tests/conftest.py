import gc
import os
import shutil
import tempfile
from importlib.metadata import version

import hypothesis
import pytest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_MODEL_CATALOG_URI"] = ""
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
# The tests' processes share a GPU, if there is one.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
hypothesis.settings.load_profile("seeded")

# The tests compile thousands of tiny programs, and run each a few times, in parallel processes.
# `make references` sets XLA_FLAGS to nothing, which leaves XLA as users have it.
if "XLA_FLAGS" not in os.environ:
    flags = ["backend_optimization_level=0", "llvm_disable_expensive_passes=true"]
    flags.append("cpu_parallel_codegen_split_count=1")
    # XLA aborts on a flag that it doesn't know, and later versions lack this one.
    if os.environ["KERAS_BACKEND"] == "jax" and version("jaxlib").startswith("0.10."):
        flags.append("cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join(f"--xla_{flag}" for flag in flags)
# Many of those programs are the same. Each process has its own cache, since JAX doesn't lock it.
JAX_CACHE = tempfile.TemporaryDirectory()
os.environ["JAX_COMPILATION_CACHE_DIR"] = JAX_CACHE.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    # Tracing makes much garbage, and each full collection would walk all that has been imported.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    from kopt.experiments.storage.client import Client

    return Client(f"sqlite:///{tmp_path_factory.mktemp('template')}/mlflow.db").file


@pytest.fixture
def folder(tmp_path, monkeypatch, empty_database):
    """A working folder with a new MLflow database, copied since making one takes seconds."""
    project = tmp_path / "project"
    project.mkdir()
    shutil.copy(empty_database, project / "mlflow.db")
    monkeypatch.chdir(project)
    return project
