"""The command on JAX and PyTorch, where TensorFlow can't be imported."""

import os

import pytest
from support.lab import kopt, logged, losses, strict_json

pytestmark = pytest.mark.slow

MINE = """
import keras, numpy as np
from kopt.experiments import Problem

def build():
    parts = [keras.layers.Dense(8, "relu"), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,)), *parts])
    model.compile("adam", "mse")
    return model

def callbacks():
    return [keras.callbacks.EarlyStopping(restore_best_weights=True)]

x = np.random.default_rng(0).normal(size=(100, 3))
problem = Problem(build, (x, x[:, :1]), name="mine", callbacks=callbacks)
"""


@pytest.mark.parametrize(("backend", "runner"), [("jax", "jax"), ("torch", "fit")])
def test_a_study_runs_and_resumes(folder, backend, runner):
    pytest.importorskip(backend)
    (folder / "mine.py").write_text(MINE)
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text("import sys; sys.modules['tensorflow'] = None")
    environment = os.environ | {"KERAS_BACKEND": backend, "PYTHONPATH": str(folder / "site")}
    command = "compare", "mine.py:problem", "-osgd(learning_rate=0.1)", "--seeds=2", "--json"
    first, again = (kopt(*command, "--epochs=3", env=environment) for _ in range(2))
    assert "4 runs, 4 reused" in again.stderr and "Warning" not in first.stderr
    rows = [losses(strict_json(x.stdout)["leaderboard"]) for x in (first, again)]
    assert rows[0] == rows[1] and {run.data.tags["runner"] for run in logged("mine")} == {runner}
