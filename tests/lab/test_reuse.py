"""Where the user's own Python runs untraced, a study starts afresh unless it is told to resume."""

import shlex
import signal
import subprocess
import time
import warnings
from pathlib import Path

import keras
import pytest
from kopt.experiments import KoptError, compare
from support.lab import KOPT, QUICK, kopt, logged, losses, strict_json, tiny

SGD = "sgd(learning_rate=0.1)"


class Config:
    RATE = 0.1


def from_config(epoch):
    return Config.RATE


def scheduled():
    return tiny(callbacks=lambda: [keras.callbacks.LearningRateScheduler(from_config)])


@pytest.mark.slow
def test_it_starts_afresh_says_what_it_leaves_and_resumes_the_latest_attempt(folder, monkeypatch):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*afresh")
        first = compare(scheduled(), SGD, **QUICK)
    monkeypatch.setattr(Config, "RATE", 0.01)
    with pytest.warns(UserWarning, match=r"2 earlier runs.*from_config.*--resume \(resume=True\)"):
        changed = compare(scheduled(), SGD, **QUICK)
    assert len(logged()) == 4 and changed.rows[0]["val_loss"] > first.rows[0]["val_loss"]
    resumed = compare(scheduled(), SGD, resume=True, **QUICK)
    assert len(logged()) == 4 and losses(resumed.rows) == losses(changed.rows)


@pytest.mark.slow
def test_the_users_word_does_not_cover_other_values(folder):
    compare(scheduled(), SGD, **QUICK)
    other = scheduled()
    other.batch_size = 16
    with pytest.warns(UserWarning, match="nothing to resume"):
        compare(other, SGD, resume=True, **QUICK)
    assert len(logged()) == 4
    with pytest.raises(KoptError, match="not both"):
        compare(other, SGD, resume=True, fresh=True)


class Mine(keras.optimizers.SGD):
    pass


@pytest.mark.slow
def test_only_the_unproven_contender_starts_afresh(folder):
    problem = tiny(callbacks=lambda: [keras.callbacks.Callback()])
    compare(problem, [SGD, Mine(0.1)], **QUICK)
    with pytest.warns(UserWarning, match="2 earlier runs.*Mine"):
        compare(problem, [SGD, Mine(0.1)], **QUICK)
    assert [run.data.params["contender"] for run in logged()].count(SGD) == 2 == len(logged()) - 4


MINE = """
import keras, numpy as np
from kopt.experiments import Problem

def build():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(loss="mse")
    return model

def callbacks():
    return [keras.callbacks.LearningRateScheduler(lambda epoch: 0.01)]

x = np.random.default_rng(0).normal(size=(100, 3))
problem = Problem(build, (x, x[:, :1]), name="tiny", callbacks=callbacks)
"""


@pytest.mark.slow
def test_ctrl_c_prints_the_command_that_resumes(folder):
    Path("my own.py").write_text(MINE)
    command = [KOPT, "compare", "my own.py:problem", f"-o{SGD}", "--seeds=40", "--fresh", "--json"]
    process = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while process.poll() is None and len(logged()) < 2:
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    output, errors = process.communicate()
    assert "with --resume" in strict_json(output)["caveats"][0]
    _, *again = shlex.split(errors.rpartition("To carry on, run: ")[2])
    assert again[-2:] == ["--json", "--resume"] and "reused" in kopt(*again).stderr
    assert len(logged(condition="attributes.status = 'FINISHED'")) == 40
