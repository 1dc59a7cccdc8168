"""The protocol's error rates: on recorded truth tables, and in the worst case for false calls."""

import importlib
from pathlib import Path

import numpy as np
import pytest

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


@pytest.fixture
def verdict(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("verdict")


@pytest.mark.parametrize("problem", ["digits", "friedman"])
def test_it_finds_the_best_and_the_losers_and_wrongs_few(verdict, problem):
    file = BENCHMARKS / "tables" / f"{problem}.npz"
    score = verdict.replay(verdict.racing, file, studies=60, seed=1)
    assert score.regret <= 0.02 and score.found >= 0.8 and score.false <= 0.05
    assert verdict.replay(verdict.one_split, file, studies=60).regret > 2 * score.regret


@pytest.mark.slow
def test_where_all_rivals_are_right_at_the_margin_few_studies_call_one_worse(verdict):
    rng, rates = np.random.default_rng(5), list(np.geomspace(1.33e-4, 0.075, 12))
    bowl = 0.1 * np.log(np.array([*rates, 1e-3]) / rates[6])[:, None] ** 2
    wronged = []
    for _ in range(400):
        tables = {}
        for i in range(6):
            noise = rng.normal(0, 0.03, (13, verdict.truth.REPLICATES))
            logs = bowl + noise - noise.mean(1, keepdims=True) + (np.log(1.03) if i else 0)
            tables[str(i)] = verdict.Table(1e-4, 0.1, 1e-3, rates, np.exp(logs), None)
        wronged.append(bool(verdict.racing(tables, rng).worse))
    assert np.mean(wronged) <= 0.05


@pytest.fixture
def regrets(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    replay = importlib.import_module("few_fits")

    def of(way, fits, names=None):
        files = (BENCHMARKS / "curves").glob("*.npz")
        tables = [replay.Table(x) for x in files if names is None or x.stem in names]
        return [replay.mean_regret(getattr(replay, way), x, fits, studies=6) for x in tables]

    return of


@pytest.mark.parametrize("fits", [5, 10])
def test_a_few_fits_have_under_half_of_hyperbands_regret(regrets, fits):
    assert np.mean(regrets("scouting", fits)) < np.mean(regrets("hyperband", fits)) / 2


@pytest.mark.parametrize(("fits", "most"), [(5, 0.02), (10, 0.015)])
@pytest.mark.parametrize(
    "names",
    [
        pytest.param(("cnn", "finetune", "language"), id="designed on"),
        pytest.param(None, id="all", marks=pytest.mark.xfail(strict=True, reason="see results.md")),
    ],
)
def test_a_few_fits_come_near_the_best(regrets, names, fits, most):
    assert np.mean(regrets("scouting", fits, names)) <= most
