import math

import numpy as np
import pytest
from kopt.experiments import KoptError
from kopt.experiments.report import tables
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
    assert "one run each, and not confirmed" in found.verdict
    assert "a: the best rate is the highest" in found.caveats[0]
    with pytest.raises(KoptError, match="no best optimizer"):
        comparison({"a": [math.inf]}).best_optimizer()


def test_good_rates_are_an_unbroken_run_around_the_chosen_one():
    tuning = [(0.001, 1.1), (0.01, 2.0), (0.0422, 1.2), (0.1, 1.0), (0.3, 3.0), (1.0, 1.05)]
    found = comparison({"a": [1.0, 1.0], "b": [2.0, 400.0]}, tuning=tuning)
    assert found.rows[0]["good_rates"] == [0.0422, 0.1]
    assert tables.effort(found)[0]["good rates"] == "0.0422 to 0.1"
    cells = [x for row in tables.quality(found) + tables.effort(found) for x in row.values()]
    assert "over +10,000%" in tables.gap(found.rows[1]) and not any(
        "×" in x or "–" in x for x in cells
    )


def test_a_late_divergence_ends_the_curve():
    found = comparison({"steady": [1.0] * 10, "lucky": [0.1] * 9 + [math.inf]})
    assert [math.isnan(x.curves("val_loss").mean(0)[-1]) for x in found.standings] == [False, True]


def test_a_notebook_and_a_prompt_show_the_table_the_verdict_and_the_code():
    found = comparison({"<b>a</b>": [1.0, 1.1], "b": [2.0, 2.1]})
    assert found.verdict in repr(found) and found.paste_line in repr(found)
    page = found._repr_html_()
    assert "<table" in page and "model.compile(" in page and "<b>a</b>" not in page
