"""A release's MLflow store reports as it did then, and its tables' models predict as they did."""

import json
import re

import pandas as pd
import pytest
from kopt.experiments import cli, predict
from kopt.experiments.records import FRESH_STATISTICS
from kopt.experiments.storage import codec
from support.lab import client, logged
from typer.testing import CliRunner

from released import record

SINCE_FORMAT_2 = [x for x in record.RELEASES if x != "0.1.0"]


def run(*arguments):
    done = CliRunner().invoke(cli.app, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


@pytest.mark.parametrize("version", ["0.1.0"])
def test_format_1_reports_the_same_measurements(release):
    then, now = json.loads((release / "leaderboard.json").read_text()), run("report", "--json")
    # How gaps and rates are judged has changed since. What was measured and chosen has not.
    judged = {"verdict", "gap", "gap_low", "gap_high", "edge", "good_rates"}
    for ours, theirs in zip(now["leaderboard"], then["leaderboard"], strict=True):
        assert all(ours[key] == theirs[key] for key in theirs.keys() - judged)
        assert ours["gap"] == pytest.approx(theirs["gap"])
    optimizer = re.search(r"optimizer=(.*)\)  #", then["use"])[1]
    assert f"optimizer = {optimizer}\n" in now["use"] and "loss=model.loss" in now["use"]
    assert (now["finished"], now["leaderboard"][0]["verdict"]) == (True, "best")
    assert "holds for this one validation set" in now["verdict"]
    assert "Leaderboard" in (release / now["report"]).read_text()


@pytest.mark.parametrize("version", SINCE_FORMAT_2)
@pytest.mark.parametrize(("problem", "file"), [("diabetes", "leaderboard"), ("houses", "houses")])
def test_it_reports_the_same(release, problem, file):
    then, now = json.loads((release / f"{file}.json").read_text()), run("report", problem, "--json")
    # Costs have been added since: to each row, and as sentences of the verdict.
    for ours, theirs in zip(now["leaderboard"], then.pop("leaderboard"), strict=True):
        assert ours.items() >= theirs.items()
    assert all(sentence in now["verdict"] for sentence in then.pop("verdict").split(". "))
    assert {key: now[key] for key in then} == then | {"report": now["report"]}
    assert "Leaderboard" in (release / now["report"]).read_text()


@pytest.mark.parametrize("version", ["0.2.0"])
def test_facts_that_format_2_kept_in_a_runs_code_are_still_reported(release):
    code = "kopt.with_options(kopt.SGD(kopt.schedules.Linear(1, steps=9)), refresh_batch_norm=True)"
    for stored in logged("diabetes"):
        client().set_tag(stored.info.run_id, "kopt.code", code)
    assert any("fixed length" in x for x in run("report", "diabetes", "--json")["caveats"])
    assert FRESH_STATISTICS in codec.decode(logged("diabetes")[0]).result.facts


@pytest.mark.parametrize("version", SINCE_FORMAT_2)
@pytest.mark.parametrize("target", record.TABLE_TARGETS)
def test_a_tables_model_predicts_the_same(release, target):
    expected = pd.read_csv(f"table-{target}.csv")
    pd.testing.assert_frame_equal(predict(f"table-{target}.keras", "rows.csv"), expected, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:The store has been moved")
@pytest.mark.parametrize(
    "version", ["0.1.0", *(pytest.param(x, marks=pytest.mark.slow) for x in SINCE_FORMAT_2)]
)
@pytest.mark.slow
def test_the_same_command_carries_on_in_it_and_loses_nothing(release):
    old = {x.info.run_id: repr(x.to_dictionary()) for x in logged("diabetes")}
    assert [row["replicates"] for row in run(*record.COMPARE)["leaderboard"]] == [3] * 3
    total = len(logged("diabetes"))
    run(*record.COMPARE)
    now = {x.info.run_id: repr(x.to_dictionary()) for x in logged("diabetes")}
    assert len(now) == total > len(old) and all(now[key] == old[key] for key in old)
