import numpy as np
import pytest
from kopt.experiments.analysis.baselines import judge


def verdict(network, baseline, maximize=False):
    (found,) = judge({"prior": {"val": baseline}}, network, "val", maximize)
    return found.verdict


@pytest.mark.parametrize(
    ("network", "baseline", "expected"),
    [
        ([0.3], [0.69], "worse"),
        ([0.68], [0.69], "undecided"),
        ([0.65, 0.66, 0.64, 0.65], [0.69] * 4, "worse"),
        ([0.688] * 4, [0.69] * 4, "undecided"),
        ([0.5, 0.51, 0.5, 0.52], [0.4, 0.42, 0.41, 0.4, 9], "better"),
    ],
)
def test_a_gain_must_be_shown(network, baseline, expected):
    assert verdict(network, baseline) == expected
    assert verdict(np.negative(network), np.negative(baseline), maximize=True) == expected


def test_luck_that_all_splits_share_is_seldom_taken_for_learning():
    rng = np.random.default_rng(0)
    studies = (0.5 + rng.normal(0, 0.02) + rng.normal(0, 0.04, 16) for _ in range(500))
    assert np.mean([verdict(x, [0.5] * 16, True) == "worse" for x in studies]) < 0.06
