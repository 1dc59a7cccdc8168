"""Real processes that are killed, starved of disk, run side by side or spread over workers."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
from kopt.experiments import compare
from kopt.experiments.execution import helpers
from kopt.experiments.storage import server
from kopt.experiments.storage.client import Client
from support.lab import KOPT, kopt, logged, losses, strict_json

pytestmark = pytest.mark.slow

MINE = """
import keras, numpy as np
from helpers import Doubles
from kopt.experiments import Problem

def build():
    print("building")
    parts = [Doubles(), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,)), *parts])
    model.compile(loss="mse")
    return model

x = np.random.default_rng(0).normal(size=(200, 3))
problem = Problem(build, (x, x[:, :1]), name="mine")
"""
HELPERS = """
import keras

class Doubles(keras.layers.Layer):
    def call(self, x):
        return 2 * x
"""
OPTIMIZERS = ["sgd", "adam", "adagrad"]
SETTINGS = {"trials": 6, "seeds": 3, "epochs": 25}
COMMAND = [
    "compare",
    *(f"-o{x}" for x in OPTIMIZERS),
    *(f"--{k}={x}" for k, x in SETTINGS.items()),
    "--json",
]


class Expected(NamedTuple):
    losses: list
    runs: int


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    home = tmp_path_factory.mktemp("code")
    (home / "mine.py").write_text(MINE)
    (home / "helpers.py").write_text(HELPERS)
    return f"{home}/mine.py:problem"


@pytest.fixture(scope="module")
def expected(reference, tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("undisturbed")):
        return Expected(losses(complete(reference).rows), len(finished()))


def complete(reference, **options):
    return compare(reference, OPTIMIZERS, **SETTINGS, verbose=False, **options)


@contextlib.contextmanager
def started(*command, **options):
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )
    try:
        yield process
    finally:
        process.kill()
        process.communicate()


def wait_for(condition, process=None):
    deadline = time.monotonic() + 180
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def finished(uri=None):
    return {run.info.run_id for run in logged("mine", "attributes.status = 'FINISHED'", uri)}


def assert_completes(reference, expected, uri=None):
    survivors = finished(uri)
    assert 0 < len(survivors) < expected.runs
    assert losses(complete(reference, tracking_uri=uri).rows) == expected.losses
    assert survivors < finished(uri) and len(finished(uri)) == expected.runs
    assert not logged("mine", "attributes.status = 'RUNNING'", uri)


def test_ctrl_c_then_kill_then_a_full_disk(folder, reference, expected):
    for how, code in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        goal = len(finished()) + 3
        with started(
            KOPT,
            *COMMAND,
            reference,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            wait_for(lambda goal=goal: len(finished()) >= goal, process)
            process.send_signal(how)
            output, errors = process.communicate()
            assert "Traceback" not in errors and process.returncode == code
        # Ctrl-C prints the standing itself, and after a kill the store has it.
        standing = strict_json(output or kopt("report", "--json").stdout)
        assert bool(output) == (code == 130) and standing["verdict"].startswith("Unfinished")
        assert len(standing["leaderboard"]) == 3 and not standing["finished"]
    # What a kill in mid-write leaves, which the one above hits only by chance.
    store = Client()
    store.start(store.experiment("mine"), "half written", {"kopt.trial": "0"})

    room = Path("mlflow.db").stat().st_size + 200_000
    full = kopt(
        *COMMAND,
        reference,
        code=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert (
        "MLflow failed" in full.stderr
        and len(list(Path("kopt-reports/unlogged").glob("*.json"))) == 1
    )
    assert_completes(reference, expected)
    assert not list(Path("kopt-reports/unlogged").glob("*.json"))


def test_a_kill_during_the_first_creation_then_two_studies_at_once(
    tmp_path, monkeypatch, reference, expected
):
    monkeypatch.chdir(tmp_path)
    with started(KOPT, *COMMAND, reference, start_new_session=True) as process:
        wait_for(lambda: any(x.stat().st_size for x in Path().glob(".partial-*.db")), process)
        os.killpg(process.pid, signal.SIGKILL)
    assert not Path("mlflow.db").exists()
    with started(KOPT, *COMMAND, reference) as first, started(KOPT, *COMMAND, reference) as second:
        for process in (first, second):
            output, errors = process.communicate()
            assert process.returncode == 0, errors
            assert losses(strict_json(output)["leaderboard"]) == expected.losses
    assert losses(strict_json(kopt("report", "--json").stdout)["leaderboard"]) == expected.losses


def test_a_server_that_goes_away_and_a_password_that_stays_secret(folder, reference, expected):
    database, port = f"sqlite:///{folder}/mlflow.db", server.free_port()
    secret = f"http://me:s3cr%40t@127.0.0.1:{port}"
    environment = os.environ | {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1"}
    with contextlib.ExitStack() as stack:
        with server.reach(database, port):
            process = stack.enter_context(
                started(KOPT, *COMMAND, reference, "--tracking-uri", secret, env=environment)
            )
            wait_for(lambda: len(finished()) >= 3, process)
        output, errors = process.communicate()
    assert (
        process.returncode == 1
        and f"MLflow failed at http://127.0.0.1:{port}." in errors
        and "Traceback" not in errors
    )
    with server.reach(database, port) as (address, _):
        assert_completes(reference, expected, address)
    written = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    assert b"s3cr" not in written and "s3cr" not in output + errors


def assert_same_but_for_rounding(rows, expected):
    assert [(x[0], x[3]) for x in losses(rows)] == [(x[0], x[3]) for x in expected.losses]
    assert [x[1] for x in losses(rows)] == pytest.approx([x[1] for x in expected.losses], rel=1e-3)


def test_local_jobs_survive_a_dead_worker(folder, reference, expected):
    with started(KOPT, *COMMAND, reference, "--jobs=2") as process:
        wait_for(lambda: len(finished()) >= 2, process)
        children = psutil.Process(process.pid).children()
        workers = [x for x in children if "popen_loky" in " ".join(x.cmdline())]
        assert len(workers) == 2
        workers[0].kill()
        output, errors = process.communicate()
    assert process.returncode == 0, errors
    result = strict_json(output)
    assert_same_but_for_rounding(result["leaderboard"], expected)
    assert "side by side" in Path(result["report"]).read_text("utf-8")
    assert len(finished()) == expected.runs
    compilations = sum(run.data.metrics["compile_seconds"] > 0 for run in logged("mine"))
    assert 3 <= compilations <= 7
    assert not psutil.wait_procs(workers, timeout=10)[1]


def test_dask_survives_a_dead_worker(folder, reference, expected, tmp_path):
    port = server.free_port()
    address, dask = f"tcp://127.0.0.1:{port}", [sys.executable, "-m", "dask"]
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with contextlib.ExitStack() as stack:

        def service(*command):
            process = subprocess.Popen(
                [*dask, *command, *loopback], cwd=tmp_path, stderr=subprocess.DEVNULL
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            return process

        service("scheduler", "--port", str(port))
        workers = [service("worker", address, "--nthreads=2", "--no-nanny") for _ in range(2)]
        process = stack.enter_context(started(KOPT, *COMMAND, reference, "--scheduler", address))
        wait_for(
            lambda: len({r.data.params.get("contender") for r in logged("mine")} - {None}) >= 2,
            process,
        )
        workers[0].kill()
        output, errors = process.communicate()
    assert process.returncode == 0, errors
    assert_same_but_for_rounding(strict_json(output)["leaderboard"], expected)
    assert len(finished()) == expected.runs and not (tmp_path / "mlflow.db").exists()


def test_workers_that_are_replaced_for_their_size_get_the_problem_again(folder, reference):
    options = ["-osgd(learning_rate=0.1)", "--jobs=2", "--seeds=1", "--epochs=1", "--json"]
    replacing = os.environ | {"LOKY_MAX_MEMORY_LEAK_SIZE": "-1e9"}
    done = kopt("compare", reference, *options, env=replacing)
    assert len(strict_json(done.stdout)["leaderboard"]) == 1 and "Warning" not in done.stderr


def test_idle_cores_help_unasked_and_change_no_digit(folder, reference, expected, monkeypatch):
    monkeypatch.setattr(helpers, "FROM_RUNS", 1)
    monkeypatch.setattr(helpers.loky, "cpu_count", lambda: 2)
    # This short study would end before a helper has started.
    monkeypatch.setattr(helpers.Helper, "start", helpers.Helper._join)
    assert losses(complete(reference).rows) == expected.losses
    helped = {"timing" in run.data.tags for run in logged("mine")}
    assert helped == {True, False} and not Path("kopt-reports/unlogged").exists()
