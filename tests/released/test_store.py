"""An MLflow store that a release wrote reports as it did then, and takes new studies."""

import json

import pytest
from kopt.experiments import cli
from support.lab import logged
from typer.testing import CliRunner

from released import record


def run(*arguments):
    done = CliRunner().invoke(cli.app, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def test_it_reports_the_same_leaderboard(release):
    then, now = json.loads((release / "leaderboard.json").read_text()), run("report", "--json")
    assert now | {"report": None} == then
    assert "Leaderboard" in (release / now["report"]).read_text()


@pytest.mark.filterwarnings("ignore:The store has been moved")
def test_the_same_command_carries_on_in_it_and_loses_nothing(release):
    then = json.loads((release / "leaderboard.json").read_text())["leaderboard"]
    old = {x.info.run_id: repr(x.to_dictionary()) for x in logged("diabetes")}
    for ours, theirs in zip(run(*record.COMPARE)["leaderboard"], then, strict=True):
        assert (ours["code"], ours["verdict"]) == (theirs["code"], theirs["verdict"])
        assert ours["diverged"] or ours["val_loss"] == pytest.approx(theirs["val_loss"], rel=1e-4)
    total = len(logged("diabetes"))
    run(*record.COMPARE)
    now = {x.info.run_id: repr(x.to_dictionary()) for x in logged("diabetes")}
    assert len(now) == total and all(now[key] == old[key] for key in old)
