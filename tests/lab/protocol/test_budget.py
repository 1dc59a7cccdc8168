import datetime

import pytest
from kopt.experiments import KoptError
from kopt.experiments.execution.budget import Budget, seconds_of


@pytest.mark.parametrize(
    "budget", ["90s", "1.5m", " 1 MIN 30 sec", "0.025h", 90, "90", datetime.timedelta(seconds=90)]
)
def test_ways_to_write_a_time(budget):
    assert seconds_of(budget) == 90


@pytest.mark.parametrize(
    "budget", ["soon", "5ms", "0m", -1, "1:30", "", True, float("nan"), "1.2.3"]
)
def test_anything_else_is_explained(budget):
    with pytest.raises(KoptError, match="such as 90s, 5m"):
        seconds_of(budget)


def test_a_budget_in_fits_sets_no_time():
    assert [Budget(x).fits for x in ("10 fits", "1 fit", " 2.5 FITS")] == [10, 1, 2.5]
    assert Budget("10 fits").seconds == Budget("5m").fits == float("inf")
    with pytest.raises(KoptError, match="at least 1 fit"):
        Budget("0.5 fits")
