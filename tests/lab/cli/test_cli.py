import os
import re

import numpy as np
import pandas as pd
import pytest
from kopt.experiments import cli
from kopt.experiments.contenders import names, parsing, registry, schedules
from kopt.experiments.problems.builtin.surfaces import SURFACES
from kopt.experiments.training.runners.tensorflow import paths
from PIL import Image
from support.lab import kopt, logged, strict_json
from typer.testing import CliRunner


def in_process(*arguments):
    return CliRunner().invoke(cli.app, arguments, catch_exceptions=False)


def test_help_imports_no_framework():
    done = kopt("compare", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "--tracking-uri" in done.stdout and "typer" in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"tensorflow", "keras", "mlflow"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "digts"], "Did you mean digits"),
        (["compare", "-o", "adm"], "Did you mean adam"),
        (["compare", "--budget", "soon"], "budget as a time"),
        (["report"], "Run `kopt compare` first"),
        (["paths", "--output", "nowhere/paths.png"], "a folder that exists"),
    ],
)
def test_a_mistake_gets_one_line_and_no_traceback(tmp_path, arguments, message):
    done = kopt(*arguments, code=2, cwd=tmp_path)
    assert message in done.stderr and len(done.stderr.splitlines()) == 1 and not done.stdout


@pytest.mark.slow
def test_json_for_a_table_with_a_failing_contender(folder):
    x = np.random.default_rng(0).normal(size=80).round(4)
    pd.DataFrame({"[red]x": x, "y": np.where(x > 0, "up", "down")}).to_csv(
        "my data.csv", sep=";", decimal=",", index=False
    )
    (folder / "bad.py").write_text("import kopt\nprint('hello')\nclass Bad(kopt.Optimizer): ...\n")
    optimizers = ["-o", "bad.py:Bad", "-o", "adam", "-o", "sgd(learning_rate=1e30)"]
    done = kopt(
        "compare",
        "my data.csv",
        "--target=Y",
        *optimizers,
        "--trials=2",
        "--seeds=2",
        "--epochs=2",
        "--json",
        code=1,
    )
    result = strict_json(done.stdout)
    assert [
        (row["optimizer"], row["verdict"], row["diverged"]) for row in result["leaderboard"]
    ] == [
        ("adam", "best", 0),
        ("sgd(learning_rate=1e+30)", "diverged", 2),
    ]
    assert "must define `rule`" in result["errors"]["Bad"] and (folder / result["report"]).exists()
    assert "Column [red]x: numbers from" in done.stderr and "Bad failed" in done.stderr
    assert not any(noise in done.stderr for noise in ("oneDNN", "XLA", "WARNING", "INFO", "cuda"))

    written = (folder / result["report"]).read_text()
    (folder / result["report"]).unlink()
    assert "optimizer = kopt.Adam(" in in_process("report", "my data.csv").stdout
    assert (folder / result["report"]).read_text() == written


def test_list_names_everything_without_starting_keras():
    done = kopt("list", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    shown = done.stdout
    assert not re.search(r"\| +keras$", done.stderr, re.MULTILINE)
    assert names.summaries() == {k: x.__doc__.splitlines()[0] for k, x in registry.BUILT_IN.items()}
    assert all(schedules.build(name, 0.1, 9) for name in names.SCHEDULES)
    assert all(name in shown for name in [*registry.BUILT_IN, "breast-cancer", "warmup-cosine"])


def test_train_logs_one_run(folder):
    assert (
        "test_accuracy" in in_process("train", "breast-cancer", "-o", "lion", "--epochs=1").stdout
    )
    assert [run.data.params["optimizer"] for run in logged("breast-cancer")] == ["lion"]


def test_a_path_is_the_optimizers_own():
    (spec,) = parsing.resolve(["sgd(learning_rate=0.015)"])
    expected = np.array([-4, 0.6]) * np.array([0.985, -0.5]) ** np.arange(11)[:, None]
    np.testing.assert_allclose(
        paths.follow(SURFACES["ravine"], spec, 10).points, expected, rtol=1e-12
    )


@pytest.mark.parametrize("surface", SURFACES)
def test_a_tuned_path_finds_the_minimum(surface):
    path = paths.follow(SURFACES[surface], *parsing.resolve(["momentum"]), SURFACES[surface].steps)
    assert min(np.linalg.norm(path.points[-1] - x) for x in SURFACES[surface].minima) < 0.1


def test_paths_draws_an_animation_even_of_a_divergence(folder):
    in_process(
        "paths",
        "saddle",
        "-o",
        "keras.Adam",
        "-o",
        "sgd(learning_rate=9)",
        "--steps=12",
        "--output=a.gif",
    )
    with Image.open("a.gif") as animation:
        assert animation.n_frames == 13
