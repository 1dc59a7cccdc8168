"""The model and the picture that a comparison writes."""

import errno
import stat
from pathlib import Path

import keras
import pytest
from kopt.experiments import KoptError, cli, compare
from support.lab import QUICK, tiny
from typer.testing import CliRunner

SGD = "sgd(learning_rate=0.1)"
FILES = {"save": Path("old.keras"), "picture": Path("old.png")}


@pytest.mark.parametrize("option", FILES)
def test_a_read_only_file_is_refused_at_the_start(tmp_path, monkeypatch, option):
    monkeypatch.chdir(tmp_path)
    FILES[option].touch(0o444)
    with pytest.raises(KoptError, match="read-only"):
        compare(tiny(), SGD, **{option: FILES[option]})
    assert list(Path().iterdir()) == [FILES[option]]


def test_a_replaced_file_keeps_its_mode_and_a_link_stays_a_link(folder):
    Path("private.keras").touch(0o600)
    FILES["save"].symlink_to("private.keras")
    FILES["picture"].touch(0o640)
    compare(tiny(), SGD, **QUICK, **FILES)
    assert [stat.S_IMODE(x.stat().st_mode) for x in FILES.values()] == [0o600, 0o640]
    assert keras.models.load_model("private.keras").count_params() == 49


def test_without_a_new_model_the_command_fails_and_the_old_one_stays(folder):
    FILES["save"].write_text("old")
    command = ["compare", "diabetes", "-osgd(learning_rate=1e30)", "--seeds=1", "--save=old.keras"]
    with pytest.warns(UserWarning, match="old.keras is still the old file"):
        assert CliRunner().invoke(cli.app, command).exit_code == 1
    assert FILES["save"].read_text() == "old"


@pytest.mark.slow
def test_a_disk_that_fills_up_at_the_end_costs_no_verdict(folder, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", fail)
    monkeypatch.setattr(keras.Model, "save", fail)
    with pytest.warns(UserWarning, match="No space left") as caught:
        result = compare(tiny(), SGD, **QUICK, **FILES)
    assert result.best and result.saved is result.picture is None
    assert sum("was saved" in str(x.message) for x in caught) == 2
