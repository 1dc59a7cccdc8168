"""A comparison leaves the files of the user's own training alone. These run on every backend."""

from pathlib import Path

import keras
import pytest
from keras import callbacks
from kopt.experiments import KoptError, compare, train
from kopt.experiments.training.trainer import Trainer
from support.lab import COMPILED, QUICK, run_trial, tiny


def writers(home):
    return [
        callbacks.BackupAndRestore(home / "backup"),
        callbacks.ModelCheckpoint(home / "best.keras", save_best_only=True),
        callbacks.ModelCheckpoint("mine/{epoch}.weights.h5", save_weights_only=True),
        callbacks.CSVLogger("mine/log.csv"),
    ]


class Checkpoints(callbacks.ModelCheckpoint):
    pass


class Saves(callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.save("mine/best.keras")
        self.model.save_weights(filepath="mine/new.weights.h5")


def snapshot(home):
    return {x: x.is_file() and (x.read_bytes(), x.stat().st_mtime_ns) for x in home.rglob("*")}


@pytest.mark.parametrize(
    "own",
    [list, pytest.param(lambda: [Saves(), Checkpoints("mine/best.keras")], marks=pytest.mark.slow)],
)
def test_neither_trials_nor_saving_the_winner_touch_them(folder, own):
    home = folder / "mine"
    (home / "backup").mkdir(parents=True)
    for name in ("backup/latest.weights.h5", "best.keras", "1.weights.h5", "log.csv"):
        (home / name).write_text("mine")
    before, problem = snapshot(home), tiny(callbacks=lambda: [*writers(home), *own()])
    result = compare(problem, "sgd(learning_rate=0.1)", **QUICK | {"seeds": 1}, save="won.keras")
    assert snapshot(home) == before and keras.models.load_model(result.saved).count_params() == 49
    assert result.best.finals[0].result.facts["runner"] == (COMPILED if own is list else "fit")


def test_one_run_for_its_own_sake_writes_them(folder):
    train(tiny(callbacks=lambda: [callbacks.ModelCheckpoint("best.keras")]), epochs=1)
    assert keras.models.load_model("best.keras").count_params() == 49


def going_back_to_epoch_1(load):
    checkpoint = callbacks.ModelCheckpoint("at-{epoch}.keras")
    back = callbacks.LambdaCallback()
    back.on_train_end = lambda logs=None: load(back.model, checkpoint)
    return [checkpoint, back]


@pytest.mark.parametrize(
    "load",
    [
        lambda model, _: model.load_weights("at-1.keras"),
        lambda model, checkpoint: model.load_weights(checkpoint.filepath.format(epoch=1)),
    ],
)
@pytest.mark.slow
def test_a_callback_reads_back_what_its_own_trial_wrote(folder, load):
    Path("at-1.keras").write_text("mine")
    result = run_trial(Trainer(tiny(callbacks=lambda: going_back_to_epoch_1(load))))
    losses = result.curves["val_loss"]
    assert losses[-1] == pytest.approx(losses[1]) and losses[2] != pytest.approx(losses[1])
    assert [x.read_text() for x in folder.glob("at-*")] == ["mine"]


@pytest.mark.slow
def test_a_callback_that_would_read_the_users_old_file_is_stopped(folder):
    Path("at-1.keras").write_text("mine")
    problem = tiny(
        callbacks=lambda: going_back_to_epoch_1(lambda *_: keras.models.load_model("at-1.keras"))
    )
    with pytest.raises(KoptError, match=r"opens at-1\.keras, but in a comparison"):
        run_trial(Trainer(problem))
    assert Path("at-1.keras").read_text() == "mine"
