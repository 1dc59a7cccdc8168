"""What a study leaves for people: summaries in MLflow, the verdict, and code that runs."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from kopt.experiments import compare
from kopt.experiments.api import publishing
from kopt.experiments.storage import archive
from kopt.experiments.storage.client import Client
from kopt.experiments.training import recompiling
from support.lab import QUICK, X, Y, client, logged, regressor, summaries, tiny

import kopt

DIVERGES = "sgd(learning_rate=1e30)"


@pytest.mark.slow
def test_each_contender_gets_one_summary_and_the_experiment_gets_the_verdict(folder, capsys):
    place = Client().experiment("tiny")
    client().set_experiment_tag(place, "mlflow.note.content", "My own notes.")
    result = compare(tiny(), [DIVERGES, "adam"], **QUICK | {"verbose": True})
    assert capsys.readouterr().out.strip() == result.verdict
    winner, loser = summaries()
    assert [x.info.run_id for x in client().search_runs([place])[:2]] == [
        winner.info.run_id,
        loser.info.run_id,
    ]
    assert (winner.info.run_name, loser.data.tags["verdict"]) == ("1. adam (best)", "diverged")
    assert winner.data.metrics["val_loss"] == pytest.approx(result.rows[0]["val_loss"])
    assert np.isnan(loser.data.metrics["val_loss"])
    assert winner.data.tags["mlflow.runColor"] != loser.data.tags["mlflow.runColor"]
    assert [x.path for x in client().list_artifacts(winner.info.run_id)] == [result.report.name]
    named = {
        x.info.run_name for x in logged(condition="tags.legend = 'adam' and tags.phase = 'tune'")
    }
    assert named == {"adam: tune, rate 0.000562", "adam: tune, rate 0.0178"}

    compare(tiny(), [DIVERGES, "adam"], **QUICK)
    assert len(summaries()) == 2
    notes = client().get_experiment(place).tags["mlflow.note.content"]
    assert notes.startswith("My own notes.") and notes.count("lowest validation loss") == 1


@pytest.mark.slow
def test_a_repeat_reads_only_the_runs_that_it_used(folder, monkeypatch):
    compare(tiny(), "sgd", **QUICK | {"seeds": 4})
    needed = compare(tiny(), "sgd", **QUICK).study.runs
    read, runs = [], Client.runs
    monkeypatch.setattr(Client, "runs", lambda *a: read.extend(found := runs(*a)) or found)
    compare(tiny(), "sgd", **QUICK)
    assert len(read) == needed + 1 < len(logged())


def test_a_groups_setting_is_tuned_and_reaches_the_code(folder):
    optimizer = "adam(learning_rate=0.01, groups=[Group('bias', rate_scale=1)])"
    result = compare(tiny(), optimizer, space={"bias.rate_scale": (1, 100)}, **QUICK)
    screened = logged(condition="tags.phase = 'tune'")
    assert {x.data.params["bias.rate_scale"] for x in screened} == {"10.0", "31.6"}
    assert len({x.data.metrics["val_loss"] for x in screened}) == 2
    assert sum(x.data.metrics["compile_seconds"] > 0 for x in logged()) == 1
    names = {"model": regressor()}
    exec(result.paste_line, names)
    scale = result.rows[0]["hyperparameters"]["bias.rate_scale"]
    assert (
        names["optimizer"].groups[0].rate_scale
        == scale
        == result.best_optimizer().groups[0].rate_scale
    )


@pytest.mark.slow
def test_the_code_runs_as_pasted_in_a_fresh_process(folder):
    Path("own.py").write_text("import kopt\nclass Mine(kopt.Momentum): pass")
    code = compare(tiny(), "own.py:Mine", **QUICK).paste_line
    start = "from keras import Sequential, layers\nmodel = Sequential([layers.Dense(1)])\n"
    end = "\nimport numpy\nprint(model.fit(*numpy.ones((2, 4, 1)), verbose=0).history)"
    done = subprocess.run(
        [sys.executable, "-c", start + code + end], capture_output=True, text=True
    )
    assert "'mae'" in done.stdout, done.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        {"loss": keras.losses.Huber(0.3), "metrics": [keras.metrics.MeanAbsoluteError("off")]},
        {"loss": [keras.losses.log_cosh], "loss_weights": [3.0], "metrics": None},
        {"loss": lambda y, p: (y - p) ** 4, "metrics": None},
    ],
)
def test_a_model_is_compiled_again_with_the_same_loss_and_metrics(arguments):
    model = regressor(**arguments)
    before = model.evaluate(X, Y, verbose=0, return_dict=True)
    given = ", ".join(recompiling.arguments(model).splitlines())
    exec(f"model.compile(kopt.SGD(), {given})", {"model": model, "keras": keras, "kopt": kopt})
    assert model.evaluate(X, Y, verbose=0, return_dict=True) == pytest.approx(before)


def test_a_metric_that_only_the_user_can_make_is_left_to_their_builder(folder):
    problem = tiny(lambda: regressor(metrics=["mae", lambda y, p: y - p]))
    result = compare(problem, "sgd(learning_rate=0.1)", **QUICK)
    assert "model.compile" not in result.paste_line and "your own metrics" in result.paste_line
    store = Client()
    assert publishing.stored(store, *archive.latest(store)[0]).paste_line == result.paste_line


@pytest.mark.slow
def test_only_a_schedule_of_fixed_length_gets_that_caveat(folder):
    def has_caveat(optimizer):
        return any("fixed length" in x for x in compare(tiny(), optimizer, **QUICK).caveats)

    assert has_caveat("keras.SGD(learning_rate=0.1)")
    assert not has_caveat("sgd(learning_rate=0.1, gradient_accumulation_steps=2)")
