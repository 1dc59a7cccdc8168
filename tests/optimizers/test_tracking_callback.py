"""`TrackingCallback`, which is here because it runs on every backend."""

import gc

import keras
import mlflow
import numpy as np
import pytest
from kopt.experiments import TrackingCallback
from support.lab import X, Y, client, logged, regressor

import kopt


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
    models[1].save("tracked.keras")
    assert keras.models.load_model("tracked.keras").optimizer.iterations.numpy() == 12


def test_two_fits_continue_the_active_run(folder):
    model = regressor(optimizer=kopt.SGD(0.1))
    mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
    try:
        with mlflow.start_run(experiment_id="0") as run:
            for rate in (0.1, 0.05):
                model.optimizer.learning_rate = rate
                model.fit(X, Y, batch_size=100, epochs=2, verbose=0, callbacks=[TrackingCallback()])
            assert client().get_run(run.info.run_id).info.status == "RUNNING"
    finally:
        mlflow.set_tracking_uri(None)
    gradients, moves = (
        client().get_metric_history(run.info.run_id, x) for x in ("grad_norm", "update_norm")
    )
    assert [p.step for p in moves] == [1, 2, 3, 4]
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
