"""Cards, settings and parents, as a study's processes see them. A script plays NVIDIA's driver."""

import contextlib
import gc
import math
import os
import subprocess
import sys

import keras
import psutil
import pytest
from cloudpickle import dumps
from kopt.experiments import KoptError, compare, train, userfiles
from kopt.experiments.execution import gpus, workers
from kopt.experiments.storage import server
from kopt.experiments.training.backend import keras_settings
from kopt.experiments.training.trainer import Trainer
from support.lab import QUICK, tiny

SGD = "sgd(learning_rate=0.1)"


@pytest.fixture
def two_cards(tmp_path, monkeypatch):
    script = tmp_path / "bin" / "nvidia-smi"
    script.parent.mkdir()
    script.write_text("#!/bin/sh\necho 'NVIDIA T4'\necho 'NVIDIA T4'\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize("function", [compare, train])
def test_a_study_names_its_device_and_an_unused_card(folder, two_cards, capsys, function):
    options = {"seeds": 1} if function is compare else {}
    with pytest.warns(UserWarning, match=r"GPU \(NVIDIA T4\), but tensorflow can't.*\[cuda\]"):
        function(tiny(), SGD, epochs=1, **options)
    assert "Training with tensorflow on " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("chosen", "cards"), [(None, ["0", "1"]), ("3, 5", ["3", "5"]), ("", []), ("-1", [])]
)
def test_only_the_cards_that_the_user_allows_count(two_cards, monkeypatch, chosen, cards):
    if chosen is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert gpus.visible() == cards and bool(gpus.unused("jax")) == bool(cards)


@pytest.mark.slow
def test_jobs_get_a_card_each_and_keras_settings(two_cards):
    task = dumps(lambda _: (os.environ["CUDA_VISIBLE_DEVICES"], keras_settings.current()))
    keras.config.set_epsilon(0.25)
    try:
        problem, settings = tiny(), keras_settings.current()
        with workers.Machines(jobs=2).workers(Trainer(problem), {}, math.inf) as started:
            assert [worker._run(task) for worker in started] == [("0", settings), ("1", settings)]
    finally:
        keras.config.set_epsilon(1e-7)


def test_the_parent_of_a_clusters_workers_leaves_them_the_cards_memory(folder, monkeypatch):
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH")
    with pytest.raises(KoptError, match="No Dask scheduler"):
        compare(tiny(), SGD, scheduler=f"nonsense://127.0.0.1:{server.free_port()}", **QUICK)
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"


@pytest.mark.slow
def test_a_worker_ends_with_a_killed_parent_even_if_its_parents_number_stays():
    child = """
import os, sys, time
from kopt.experiments.execution.processes import _initializer
parent = os.getppid()
os.getppid = lambda: parent  # as on Windows
print(os.getpid(), flush=True)
_initializer()(parent)
time.sleep(120)
"""
    code = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    with contextlib.suppress(psutil.TimeoutExpired):
        worker.wait(10)
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE


def test_the_users_modules_are_found_while_others_are_being_imported(tmp_path, monkeypatch):
    class Garbage:
        """A collection may begin at any allocation, and lets another thread's import in."""

        def __del__(self):
            monkeypatch.setitem(sys.modules, "just_imported", sys)

    (tmp_path / "mine.py").write_text("x = 1")
    with userfiles.afresh():
        userfiles.load(f"{tmp_path}/mine.py:x")
        thresholds, garbage = gc.get_threshold(), Garbage()
        gc.collect(0)
        garbage.cycle = garbage
        del garbage
        gc.set_threshold(500)
        try:
            assert userfiles.loaded_modules()[0] == "kopt_user_mine"
        finally:
            gc.set_threshold(*thresholds)
