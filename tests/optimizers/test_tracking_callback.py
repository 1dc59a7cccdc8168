"""`TrackingCallback`, which is here because it runs on every backend."""

import contextlib
import gc

import keras
import mlflow
import numpy as np
import pytest
from kopt.experiments import TrackingCallback
from kopt.experiments.storage import server
from support.lab import BACKEND, X, Y, client, logged, regressor

import kopt


def curve(run_id, name):
    return [point.value for point in client().get_metric_history(run_id, name)]


@pytest.mark.parametrize(
    ("kind", "label"), [(kopt.SGD, "sgd"), (keras.optimizers.SGD, "keras.SGD")]
)
def test_it_logs_a_users_fit_and_changes_nothing(folder, kind, label):
    models = []
    for hooks in ([], [TrackingCallback(seed=3)]):
        keras.utils.set_random_seed(3)
        models.append(regressor(optimizer=kind(0.1)))
        history = (
            models[-1]
            .fit(X, Y, 32, 3, 0, hooks, validation_data=(X[:9], Y[:9]), shuffle=False)
            .history
        )
    assert all(map(np.array_equal, *(model.get_weights() for model in models)))
    (run,) = logged("fit")
    typed = {"optimizer": label, "learning_rate": "0.1", "batch_size": "32", "seed": "3"}
    assert run.data.params.items() >= typed.items() and run.info.status == "FINISHED"
    points = client().get_metric_history(run.info.run_id, "val_loss")
    assert [(p.step, p.value) for p in points] == list(enumerate(history["val_loss"], 1))
    assert (run.data.metrics["examples"], run.data.metrics["updates"]) == (300, 12)
    assert {"train_mae", "train_seconds", "compile_seconds", "state_bytes"} <= set(run.data.metrics)
    assert "apply" not in vars(models[1].optimizer)
    assert type(models[1].train_function) is type(models[0].train_function)
    models[1].save("tracked.keras")
    assert keras.models.load_model("tracked.keras").optimizer.iterations.numpy() == 12


def test_two_fits_continue_the_active_run(folder):
    model = regressor(optimizer=kopt.SGD(0.1))
    mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
    try:
        with mlflow.start_run(experiment_id="0") as run:
            for rate, callback in zip((0.1, 0.05), [TrackingCallback()] * 2, strict=True):
                model.optimizer.learning_rate = rate
                model.fit(X, Y, batch_size=100, epochs=2, verbose=0, callbacks=[callback])
            assert client().get_run(run.info.run_id).info.status == "RUNNING"
    finally:
        mlflow.set_tracking_uri(None)
    gradients, moves = (
        client().get_metric_history(run.info.run_id, x) for x in ("grad_norm", "update_norm")
    )
    assert [p.step for p in moves] == [1, 2, 3, 4]
    assert curve(run.info.run_id, "examples") == [100, 200, 300, 400]
    assert curve(run.info.run_id, "updates") == [1, 2, 3, 4]
    assert [m.value / g.value for m, g in zip(moves, gradients, strict=True)] == pytest.approx(
        [0.1, 0.1, 0.05, 0.05], rel=1e-4
    )


def test_a_fit_that_raises_leaves_no_run_running(folder):
    failing = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        regressor().fit(X, Y, verbose=0, callbacks=[TrackingCallback(), failing])
    del failing
    keras.backend.clear_session()
    gc.collect()
    assert [run.info.status for run in logged("fit")] == ["KILLED"]


def test_a_whole_epoch_in_one_call_into_the_run_that_the_environment_names(folder, monkeypatch):
    run_id = client().create_run("0").info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    model = regressor(optimizer=kopt.SGD(), steps_per_execution=8)
    model.fit(X[:60], Y[:60], 16, verbose=0, callbacks=[TrackingCallback()], shuffle=False)
    run = client().get_run(run_id)
    assert (run.data.params["batch_size"], run.data.metrics["examples"]) == ("16", 60)
    assert run.info.status == "RUNNING" and not logged("fit")


@pytest.mark.slow
def test_with_autolog_each_validation_is_logged_once(folder):
    mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
    mlflow.keras.autolog(log_models=False, log_datasets=False)
    try:
        with mlflow.start_run(experiment_id="0") as run:
            options = {"validation_data": (X, Y), "callbacks": [TrackingCallback()]}
            history = regressor().fit(X, Y, epochs=2, verbose=0, **options).history
        mlflow.flush_async_logging()
    finally:
        mlflow.keras.autolog(disable=True)
        mlflow.set_tracking_uri(None)
    assert sorted(curve(run.info.run_id, "val_loss")) == sorted(history["val_loss"])
    assert len(curve(run.info.run_id, "grad_norm")) == 2


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "tensorflow", reason="The backend has no part in it")
def test_a_server_that_is_down_is_tried_once_and_later_gets_all(folder):
    database, port = f"sqlite:///{folder}/mlflow.db", server.free_port()
    with contextlib.ExitStack() as stack:

        def switch(epoch, logs):
            if epoch == 1:
                stack.close()
            if epoch == 4:
                stack.enter_context(server.reach(database, port))

        address, _ = stack.enter_context(server.reach(database, port))
        hooks = [keras.callbacks.LambdaCallback(switch), TrackingCallback(tracking_uri=address)]
        with pytest.warns(UserWarning, match="Training goes on") as warned:
            regressor().fit(X, Y, epochs=5, verbose=0, callbacks=hooks)
    assert len([x for x in warned if "Training goes on" in str(x.message)]) == 1
    (run,) = logged("fit")
    assert run.info.status == "FINISHED" and len(curve(run.info.run_id, "train_loss")) == 5
