import math

import numpy as np
import pytest
from kopt.experiments import KoptError
from support.synthetic import comparison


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
    assert found.verdict == (
        "top at 0.1 has the lowest validation loss (1.1). near is as good. "
        "This holds for this one validation set."
    )
    assert found.to_json()["leaderboard"][-1]["val_loss"] is None
    top = found.rows[0]
    assert (top["test_loss"], top["default_val_loss"]) == pytest.approx((7.9, 5.2))
    assert (top["good_rates"], top["edge"]) == ([0.1, 0.3], None)
    assert (top["updates_to_target"], top["examples_to_target"], top["seconds_to_target"]) == (
        90,
        2880,
        9 / 8,
    )
    assert math.isnan(found.rows[2]["updates_to_target"])


def test_too_few_seeds_an_edge_and_no_survivor_are_said():
    found = comparison({"a": [1.0], "b": [4.0]}, tuning=[(0.01, 2.0), (0.1, 1.0)])
    assert found.rows[1]["verdict"] == "undecided"
    assert "1 replicate can't tell a from b" in found.verdict
    assert "a: the best rate is the highest" in found.caveats[0]
    with pytest.raises(KoptError, match="no best optimizer"):
        comparison({"a": [math.inf]}).best_optimizer()
