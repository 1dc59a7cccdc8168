import numpy as np
import pytest
from kopt.experiments.analysis import statistics
from scipy import stats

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
