import math

import numpy as np
import pytest
from kopt.experiments import KoptError, statistics
from scipy import stats
from support.synthetic import comparison

NOISES = {
    "normal": lambda rng: 1 + 0.1 * rng.normal(size=(12, 5)),
    "skewed": lambda rng: rng.lognormal(0, 0.5, (12, 5)),
    "unequal": lambda rng: np.exp(rng.normal(size=(12, 5)) * np.geomspace(0.02, 0.5, 12)[:, None]),
    "around zero": lambda rng: rng.normal(size=(12, 5)),
}


@pytest.mark.parametrize("noise", NOISES)
def test_among_twelve_equals_one_is_called_worse_in_at_most_5_percent_of_studies(noise):
    rng = np.random.default_rng(0)
    studies = [statistics.judge(NOISES[noise](rng) * rng.lognormal(0, 0.2, 5)) for _ in range(1500)]
    assert np.mean([any(verdict == "worse" for verdict, _ in study) for study in studies]) <= 0.05


def test_a_clear_gap_is_found_even_when_seeds_differ_by_more():
    rng, found = np.random.default_rng(0), []
    for _ in range(300):
        losses = rng.lognormal(0, 0.02, (12, 5)) * rng.lognormal(0, 0.5, 5)
        losses[3] *= 1.3
        found.append(statistics.judge(losses)[3][0] == "worse")
    assert np.mean(found) > 0.95


def test_the_interval_is_scipys_paired_one():
    ours, best = [1.3, 1.5, 1.2, 1.6], [1.0, 1.1, 1.05, 1.2]
    interval = stats.ttest_rel(np.log(ours), np.log(best)).confidence_interval(1 - 0.05 / 6)
    gap = statistics.gap(ours, best, 4)
    assert (gap.low, gap.high) == pytest.approx(np.expm1(interval))


def test_ranking_uses_validation_loss_and_counts_divergence_against():
    base = np.array([1.0, 1.1, 1.2])
    found = comparison(
        {"lucky": [0.1, 0.1, math.inf], "far": base * 2, "near": base * 1.005, "top": base}
    )
    board = found.leaderboard
    assert list(zip(board.contender, board.verdict, board.diverged, strict=True)) == [
        ("top", "best", 0),
        ("near", "tied", 0),
        ("far", "worse", 0),
        ("lucky", "diverged", 1),
    ]
    assert (
        found.verdict
        == "top has the lowest validation loss (1.1), but 3 seeds can't tell it from near."
    )
    assert found.to_json()["leaderboard"][-1]["val_loss"] is None
    top = found.rows[0]
    assert (top["test_loss"], top["default_val_loss"]) == pytest.approx((7.9, 3))
    assert (top["good_rates"], top["edge"]) == ([0.1, 0.3], None)
    assert (top["updates_to_target"], top["examples_to_target"], top["seconds_to_target"]) == (
        90,
        2880,
        9 / 8,
    )
    assert math.isnan(found.rows[2]["updates_to_target"])


def test_too_few_seeds_an_edge_and_no_survivor_are_said():
    found = comparison({"a": [1.0], "b": [4.0]}, tuning=[(0.01, 2.0), (0.1, 1.0)])
    assert found.rows[1]["verdict"] == "tied"
    assert "one seed is too few" in found.verdict
    assert "a: the best rate is the highest" in found.caveats[0]
    with pytest.raises(KoptError, match="no best optimizer"):
        comparison({"a": [math.inf]}).best_optimizer()
