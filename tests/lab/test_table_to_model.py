"""From a table, through a study and its baselines, to predictions for new rows."""

import csv
import io
import zipfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from kopt.experiments import KoptError, cli, compare, predict, train
from kopt.experiments.api import loading
from sklearn import metrics
from support.lab import kopt, strict_json
from typer.testing import CliRunner

ADAM = "adam(learning_rate=0.01)"
SMALL = {"seeds": 4, "epochs": 12, "verbose": False}


def houses(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"area": rng.uniform(500, 3000, rows).round(1)})
    frame["zip"] = rng.choice(["02134", "10001", "94110"], rows)
    frame["sold"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, rows), "D")
    frame["price"] = 100 * frame.area + 50_000 * (frame.zip == "02134") + rng.normal(0, 5000, rows)
    return frame


def test_a_regression_is_scored_and_predicted_in_its_own_units(folder):
    frame, new = houses(), houses(50, seed=1)
    frame.to_csv("houses.csv", index=False)
    result = compare("houses.csv", ADAM, target="price", save="model.keras", **SMALL)
    problem = loading.load("houses.csv", target="price")
    validation = frame.iloc[problem.rows(problem.pool.resampler, 1)[1]]
    errors = predict("model.keras", validation).prediction - validation.price
    assert errors.abs().mean() == pytest.approx(
        result.best.finals[0].result.last("val_mae"), rel=1e-3
    )

    mean, linear, _ = result.baselines.to_dict("records")
    assert (mean["verdict"], linear["verdict"]) == ("worse", "better")
    assert linear["val_mae"] == pytest.approx(5000 * np.sqrt(2 / np.pi), rel=0.15)
    assert "A linear model beats the network" in result.verdict
    assert "Simpler models" in result.report.read_text()
    rebuilt = CliRunner().invoke(cli.app, ["report", "--json"], catch_exceptions=False).stdout
    assert strict_json(rebuilt) == result.to_json()

    expected = predict("model.keras", new)
    respelled = new.assign(area=[f"{x:,}".translate({44: ".", 46: ","}) for x in new.area])
    respelled = respelled.assign(zip=new.zip.astype(int), note="hi").rename(columns=str.upper)
    respelled.iloc[:, ::-1].to_csv("new.csv", sep=";", index=False, date_format="%d.%m.%Y")
    pd.testing.assert_frame_equal(predict("model.keras", "new.csv"), expected)
    with pytest.warns(UserWarning, match="Cells of '(zip|area)': 50"):
        unknown = predict("model.keras", new.assign(zip="99999", area=None))
    assert np.isfinite(unknown.prediction).all()
    assert predict("model.keras", new[:0]).empty
    with pytest.raises(KoptError, match="the column 'area', 'sold'"):
        predict("model.keras", new[["zip"]])
    with pytest.raises(KoptError, match="'area' holds numbers, but row 1 has 'big'"):
        predict("model.keras", new.assign(area="big"))
    with pytest.warns(UserWarning, match="other units"):
        predict("model.keras", new.assign(area=1000 * new.area))


@pytest.mark.slow
def test_shuffled_labels_have_no_winner(folder):
    frame = houses(1000).assign(bad=np.random.default_rng(5).random(1000) < 0.05)
    result = compare(frame, ADAM, target="bad", **SMALL)
    assert result.verdict.startswith("The network isn't shown to beat always predicting the prior")
    assert result.to_json()["use"] is None and result.study.metric == "auc"
    assert result.baselines.val_auc[0] == 0.5
    assert min(len(x.result.curves["val_loss"]) for x in result.best.finals) < 13


def banded(folder):
    frame = houses()
    frame["band"] = pd.cut(frame.pop("price"), [0, 9e4, 28e4, 1e6], labels=["=1+1", "Mid", "-"])
    return frame, train(frame, ADAM, target="band", epochs=8, save="model.keras", verbose=False)


def test_classes_come_back_by_name_with_their_probabilities(folder):
    frame, run = banded(folder)
    problem = loading.load(frame, target="band")
    test = frame.iloc[problem.pool.resampler.test]
    found = predict("model.keras", test)
    balanced = metrics.balanced_accuracy_score(test.band, found.prediction)
    assert run.result.last("test_balanced_accuracy") == pytest.approx(balanced) and balanced > 0.7
    chances = [found.loc[row, f"probability_{band}"] for row, band in test.band.items()]
    assert -np.log(chances).mean() == pytest.approx(run.result.last("test_loss"), rel=1e-4)
    assert keras.models.load_model("model.keras").optimizer.iterations.numpy() > 0
    with zipfile.ZipFile("model.keras") as archive:
        assert {name.rpartition(".")[2] for name in archive.namelist()} == {"json", "h5"}


@pytest.mark.slow
def test_the_command_predicts_in_a_fresh_process_and_its_text_stays_text(folder):
    frame, _ = banded(folder)
    frame.to_excel("new.xlsx", index=False)
    header, *rows = csv.reader(io.StringIO(kopt("predict", "model.keras", "new.xlsx").stdout))
    assert header == ["prediction", "probability_-", "probability_=1+1", "probability_Mid"]
    assert len(rows) == 600 and {row[0] for row in rows} == {"'=1+1", "Mid", "'-"}
    assert "holds no table's encoding" in kopt("predict", "new.xlsx", "new.xlsx", code=2).stderr


@pytest.mark.slow
def test_two_numbered_classes_stay_numbers(folder):
    frame = houses().assign(price=lambda x: np.where(x.price > 2e5, 1, -1))
    train(frame, ADAM, target="price", time="sold", epochs=5, save="model.keras", verbose=False)
    found = predict("model.keras", frame)
    assert (found.prediction == frame.price).mean() > 0.9
    assert ((found["probability_1"] > 0.5) == (found.prediction == 1)).all()


@pytest.mark.slow
def test_a_long_tail_is_learned_as_logs_and_no_cell_is_stored(folder):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"x": rng.normal(size=400) + 7654, "mail": rng.choice(["a@b.c", "d@e.f"], 400)}
    )
    frame["sales"] = np.exp(5 + 1.5 * (frame.x - 7654) + rng.normal(0, 0.1, 400))
    result = compare(frame, ADAM, target="sales", save="m.keras", budget="1 fit", verbose=False)
    problem = loading.load(frame, target="sales")
    assert "on a log scale" in problem.notes[0] and "a@b.c" in " ".join(problem.notes)
    seed = result.best.finals[0].trial.seed
    validation = frame.iloc[problem.rows(problem.pool.resampler, seed)[1]]
    found = predict("m.keras", validation).prediction
    errors, run = (found - validation.sales).abs(), result.best.finals[0].result
    assert np.median(errors / validation.sales) < 0.15 and found.min() > 0
    measured = run.last("val_mae"), run.last("val_rmse")
    assert (errors.mean(), np.sqrt((errors**2).mean())) == pytest.approx(measured, rel=1e-3)
    assert result.baselines.val_mae[1] < 0.2 * result.baselines.val_mae[0]
    for file in (x for x in Path().rglob("*") if x.is_file() and x.suffix != ".keras"):
        assert b"a@b.c" not in file.read_bytes() and b"from 765" not in file.read_bytes()


@pytest.mark.slow
def test_a_study_that_ends_in_scouting_has_baselines_too(folder):
    frame = houses(1000).assign(noise=np.random.default_rng(5).normal(size=1000))
    results = [
        compare(frame, "adam", target=x, budget="3 fits", verbose=False) for x in ("price", "noise")
    ]
    assert [(x.is_scouted, len(x.baselines), x.has_learned) for x in results] == [
        (True, 3, True),
        (True, 3, False),
    ]
