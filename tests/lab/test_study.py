"""`compare` with a real MLflow database: what it logs, and what it reuses."""

import collections
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from kopt.experiments import Comparison, KoptError, Problem, compare
from kopt.experiments.storage import archive
from kopt.experiments.storage.client import Client
from kopt.experiments.training.backend import devices
from kopt.experiments.training.trainer import Trainer
from support.lab import QUICK, X, Y, client, logged, losses, regressor, summaries, tiny

import kopt


def rebuilt():
    store = Client()
    experiment, study = archive.latest(store)[0]
    curves = functools.partial(archive.with_curves, store)
    return Comparison(study, archive.runs_of(store, experiment, study), curves)


def test_what_is_logged(folder):
    result = compare(tiny(), ["adam(beta_2=0.99)", "keras.SGD"], **QUICK, schedule="cosine")
    runs = logged()
    phases = collections.Counter(r.data.tags["phase"] for r in runs)
    assert (phases["tune"], phases["final"], set(phases)) == (
        4,
        4,
        {"tune", "final", "default", "race"},
    )
    assert {r.info.status for r in runs} == {"FINISHED"} and len(
        {r.data.params["study"] for r in runs}
    ) == 1
    for run in runs:
        assert ("test_loss" in run.data.metrics) == (run.data.params["seed"] != "0")
        assert not {"mlflow.user", "mlflow.source.name", "mlflow.parentRunId"} & set(run.data.tags)
    (default,) = logged(
        condition="tags.`kopt.tuned` = '{}' and params.seed = '1' and params.beta_2 = '0.99'"
    )
    typed = {
        "optimizer": "adam(beta_2=0.99)",
        "learning_rate": "0.001",
        "beta_1": "0.9",
        "batch_size": "32",
    }
    assert default.data.params.items() >= typed.items()
    assert default.data.tags["version.keras"] == keras.__version__
    assert set(default.data.metrics) == {
        "train_loss",
        "val_loss",
        "train_mae",
        "val_mae",
        "test_loss",
        "test_mae",
        "learning_rate",
        "grad_norm",
        "update_norm",
        "examples",
        "updates",
        "train_seconds",
        "compile_seconds",
        "other_seconds",
        "batches",
        "state_bytes",
    }
    starts = collections.defaultdict(set)
    for run in runs:
        history = client().get_metric_history(run.info.run_id, "val_loss")
        steps, may_stop = [point.step for point in history], run.data.tags["phase"] == "tune"
        assert steps == [0, 1, 2] or (may_stop and steps == [0, 1])
        starts[run.data.params["seed"]].add(history[0].value)
    assert [len(x) for x in starts.values()] == [1] * 3 and len(set.union(*starts.values())) == 3

    for row in result.rows:
        own = [r.data for r in runs if r.data.params["contender"] == row["contender"]]
        (rate,) = {r.params["learning_rate"] for r in own if r.tags["phase"] == "final"}
        assert row["hyperparameters"]["learning_rate"] == float(rate)
        assert row["val_loss"] == pytest.approx(
            np.mean([r.metrics["val_loss"] for r in own if r.tags["phase"] == "final"])
        )
    assert rebuilt().to_json() == result.to_json() | {"report": "None"}
    artifacts = client().list_artifacts(summaries()[0].info.run_id)
    assert [x.path for x in artifacts] == [result.report.name]


@pytest.mark.slow
def test_only_what_is_missing_is_run(folder, monkeypatch):
    trained, run = [], Trainer.run
    monkeypatch.setattr(Trainer, "run", lambda *a, **k: trained.append(a) or run(*a, **k))

    def added(optimizers, **options):
        before = len(trained), len(logged())
        result = compare(tiny(), optimizers, **QUICK | options)
        assert losses(rebuilt().rows) == losses(result.rows)
        return result, (len(trained) - before[0], len(logged()) - before[1])

    first, counts = added("sgd")
    whole = counts
    assert whole[0] == whole[1] > 6
    again, counts = added("sgd")
    assert counts == (0, 0) and again.to_json() == first.to_json()
    added(["sgd", "adam"], seeds=3)
    assert {x[2].seed for x in trained[whole[0] :] if x[1].name == "sgd" and not x[2].tuned} <= {3}
    assert added("sgd", metric="mae")[0].study.key == first.study.key
    assert losses(added("sgd")[0].rows) == losses(first.rows)
    larger, counts = added("sgd", trials=6)
    assert 0 < counts[0] < counts[1] and larger.study.key != first.study.key
    fresh, counts = added("sgd", fresh=True)
    assert counts == whole and losses(fresh.rows) == losses(first.rows)
    assert added("sgd")[0].study.key == fresh.study.key != first.study.key
    with monkeypatch.context() as patch:
        patch.setattr(devices, "machine", lambda: "another device")
        assert added("sgd")[1] == whole

    moved = folder.rename(folder.with_name("moved #1"))
    monkeypatch.chdir(moved)
    with pytest.warns(UserWarning, match="has been moved"):
        result = compare(tiny(), "sgd", **QUICK)
    assert (
        losses(result.rows) == losses(first.rows) and result.report.exists() and not folder.exists()
    )


@pytest.mark.slow
def test_where_kopt_cannot_tell_it_reuses_nothing(folder):
    def in_python(x):
        return tf.ensure_shape(tf.py_function(tf.tanh, [x], "float32"), (None, 8))

    problem = tiny(lambda: regressor(layers.Lambda(in_python, output_shape=(8,))))
    compare(problem, "sgd(learning_rate=0.1)", **QUICK)
    with pytest.warns(UserWarning, match="starts afresh.*in_python"):
        compare(problem, "sgd(learning_rate=0.1)", **QUICK)
    assert len(logged()) == 4


@pytest.mark.slow
def test_a_shuffled_stream_resumes_until_its_contents_change(folder):
    x = X.copy()

    def stream():
        return tf.data.Dataset.from_tensor_slices((x, Y)).shuffle(100).batch(50)

    problem, totals = Problem(regressor, stream, stream, name="tiny"), []
    for change in (0, 0, 1):
        x[0, 0] += change
        result = compare(problem, "sgd(learning_rate=0.1)", **QUICK)
        totals.append(len(logged()))
    assert totals == [2, 2, 4] and result.to_json()["leaderboard"][0]["test_loss"] is None


class Faulty(kopt.Optimizer):
    def rule(self, g, w, state, h):
        raise RuntimeError("out of ideas")


@pytest.mark.slow
def test_an_exception_and_a_divergence_are_recorded_while_the_others_finish(folder):
    result = compare(tiny(), [Faulty, "sgd(learning_rate=1e20)", "adagrad"], **QUICK)
    assert list(result.errors) == ["Faulty"] and "out of ideas" in result.errors["Faulty"]
    assert list(result.leaderboard.verdict) == ["best", "diverged"]
    assert rebuilt().errors == result.errors and "out of ideas" in result.report.read_text()
    assert len(logged(condition="attributes.status = 'FAILED'")) == 1
    assert [
        np.isnan(r.data.metrics["val_loss"]) for r in logged(condition="tags.diverged = 'true'")
    ] == [True] * 3


@pytest.mark.slow
def test_a_deleted_experiment_and_a_name_with_quotes(folder):
    name = 'it\'s "50%" <b>'
    compare(tiny(name=name), "sgd(learning_rate=0.1)", **QUICK)
    client().delete_experiment(client().get_experiment_by_name(f"kopt/{name}").experiment_id)
    compare(tiny(name=name), "sgd(learning_rate=0.1)", **QUICK)
    assert len(logged(name)) == 2 and rebuilt().study.problem == name


def test_an_old_file_store_is_explained(tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "0" / "meta.yaml").write_text("name: Default\n")
    with pytest.raises(KoptError, match=r"migrate-filestore.*--tracking-uri"):
        Client(tmp_path.as_uri()).experiment("tiny")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 0}, "trials must be"),
        ({"seeds": 2.5}, "seeds must be"),
        ({"budget": "soon"}, "budget as a time"),
        ({"metric": "mea"}, "Did you mean mae"),
        ({"metric": "mae:up"}, "mae:max or mae:min"),
        ({"batch_size": "half"}, "batch size"),
        ({"schedule": "cosin"}, "Did you mean cosine"),
        ({"space": {"lerning_rate": (1, 2)}}, "Did you mean learning_rate"),
        ({"space": {"beta_1": (0.5, 2)}}, "beta_1"),
        ({"jobs": 2, "scheduler": "tcp://127.0.0.1:1"}, "not both"),
    ],
)
def test_wrong_settings_are_refused_before_anything_is_written(
    tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KoptError, match=message):
        compare(tiny(), "adam", **options)
    assert not list(tmp_path.iterdir())
