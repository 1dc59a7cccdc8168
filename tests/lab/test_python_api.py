"""`compare` and `train` from Python are the same product as the commands."""

import contextlib
import importlib
import inspect
import os
import sqlite3
import sys
from pathlib import Path

import mlflow
import pandas as pd
import pytest
import tensorflow as tf
import typer
from kopt.experiments import KoptError, cli, compare, train
from kopt.experiments.errors import StoreError
from kopt.experiments.storage import archive
from kopt.experiments.storage.client import Client
from support.lab import QUICK, X, Y, client, logged, strict_json, tiny
from typer.testing import CliRunner

SGD = "sgd(learning_rate=0.1)"


def command(*arguments):
    return CliRunner().invoke(cli.app, arguments, catch_exceptions=False)


@pytest.mark.parametrize("function", [compare, train])
def test_every_option_is_a_keyword_and_an_unknown_one_gets_the_nearest(function):
    options = typer.main.get_command(cli.app).commands[function.__name__].params
    names = {x.opts[0].removeprefix("--").replace("-", "_") for x in options}
    assert names <= inspect.signature(function).parameters.keys()
    with pytest.raises(TypeError, match=r"Unknown keyword 'epoch'\. Did you mean epochs"):
        function("digits", epoch=3)


def test_a_table_with_the_commands_options(folder, capsys):
    pd.DataFrame({"\x1b]0;title\x07\x1b[2Jx": X[:, 0], "y": Y[:, 0]}).to_csv(
        "data.csv", index=False
    )
    options = QUICK | {"space": ["learning_rate=0.01:0.1"], "picture": "a.svg", "verbose": True}
    result = compare(Path("data.csv"), optimizer="sgd", target="y", json=True, **options)
    shown = capsys.readouterr()
    assert strict_json(shown.out) == result.to_json() and Path("a.svg").exists()
    assert "\\x1b]0;title" in shown.err and "\x1b" not in shown.err


def test_an_active_run_gets_the_verdict_and_a_link(folder):
    mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
    try:
        with mlflow.start_run(experiment_id="0", description="Mine.") as run:
            result = compare(tiny(), SGD, **QUICK)
            assert mlflow.active_run().info.run_id == run.info.run_id
    finally:
        mlflow.set_tracking_uri(None)
    tags, place = client().get_run(run.info.run_id).data.tags, logged()[0].info.experiment_id
    assert tags["kopt.verdict"] == result.verdict and f"#/experiments/{place}/" in tags["kopt.link"]
    assert tags["mlflow.note.content"] == f"Mine.\n\n[kopt's study]({tags['kopt.link']})"


@pytest.mark.slow
def test_a_named_experiment_holds_several_problems(folder, monkeypatch):
    compare(tiny(name="first"), SGD, experiment="/Users/me/lab", **QUICK)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "/Users/me/lab")
    compare(tiny(name="second"), SGD, **QUICK)
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    assert {x.name for x in client().search_experiments()} == {"Default", "/Users/me/lab"}
    assert [study.problem for _, study in archive.latest(Client())] == ["second", "first"]
    shown = command("report", "first", "--experiment", "/Users/me/lab", "--json").stdout
    assert strict_json(shown)["problem"] == "first"


def test_an_experiment_can_be_chosen_by_its_number(folder, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", client().create_experiment("kopt/chosen"))
    train(tiny(), SGD, epochs=1)
    assert len(logged("chosen")) == 1
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "99")
    with pytest.raises(KoptError, match="MLFLOW_EXPERIMENT_ID is 99"):
        train(tiny(), SGD, epochs=1)


@pytest.mark.slow
def test_a_report_misses_the_runs_that_were_deleted(folder):
    result = compare(tiny(), [SGD, "sgd(learning_rate=0.001)", "sgd(learning_rate=0.0)"], **QUICK)
    assert result.rows[0]["contender"] == SGD
    for run in logged():
        params = run.data.params
        if params["contender"] == SGD or (params["learning_rate"], params["seed"]) == ("0.0", "1"):
            client().delete_run(run.info.run_id)
    verdict = strict_json(command("report", "--json").stdout)["verdict"]
    assert verdict.startswith(f"The store has lost 3 of this study's 6 runs, and {SGD} was best")


def test_a_report_that_cannot_be_uploaded_costs_no_result(folder):
    client().create_experiment("kopt/tiny", "mlflow-artifacts:/1")
    with pytest.warns(UserWarning, match="The report is only in"):
        assert compare(tiny(), SGD, **QUICK).report.exists()


def test_results_wait_in_the_output_folder(folder):
    with contextlib.closing(sqlite3.connect("mlflow.db")) as database:
        database.execute(
            "CREATE TRIGGER full BEFORE INSERT ON runs BEGIN SELECT RAISE(FAIL, 'full'); END"
        )
    with pytest.raises(StoreError):
        compare(tiny(), SGD, output="elsewhere", **QUICK)
    assert len(list(Path("elsewhere/unlogged").iterdir())) == 1
    assert not Path("kopt-reports").exists()


MINE = """
import numpy as np
from beside import SCALE
from kopt.experiments import Problem
from support.lab import X, Y, regressor

problem = Problem(regressor, (X, SCALE * Y + np.loadtxt("shift.txt")))
"""


@pytest.mark.slow
def test_a_file_is_run_anew_with_what_it_reads_and_imports(folder, monkeypatch):
    Path("mine.py").write_text(MINE)
    monkeypatch.syspath_prepend(folder)
    scores = []
    for scale, shift in ((1, 0), (2, 0), (2, 5)):
        Path("beside.py").write_text(f"SCALE = {scale}")
        os.utime("beside.py", (0, 0))
        Path("shift.txt").write_text(str(shift))
        own = importlib.import_module("beside")
        scores.append(train("mine.py:problem", SGD, epochs=1).result.curves["val_loss"][0])
        assert sys.modules["beside"] is own
    del sys.modules["beside"]
    assert scores == sorted(set(scores))


def test_the_users_own_noise_is_not_left_seeded(folder):
    tf.random.set_seed(None)
    train(tiny(), SGD, epochs=1)
    noise = tf.data.Dataset.range(1).map(lambda _: tf.random.normal(()))
    assert len({float(x) for _ in range(3) for x in noise}) == 3
