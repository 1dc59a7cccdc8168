"""The splits that kopt makes."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kopt.experiments import KoptError, Problem
from kopt.experiments.api import loading
from support.lab import regressor


def rows(problem, seed):
    return [split.data[0] for split in problem.splits(seed) if split]


@given(st.integers(10, 300), st.integers(1, 9), st.integers(1, 1000))
def test_splits_share_no_row_or_group_and_the_test_rows_stay_apart(examples, size, seed):
    x = np.arange(examples)
    groups = pd.Series(x // size).map("patient {}".format) if 1 < size <= examples / 5 else None
    problem, again = (Problem(regressor, (x, x % 3), groups=groups) for _ in range(2))
    splits = rows(problem, seed)
    assert all(map(len, splits)) and np.array_equal(np.sort(np.concatenate(splits)), x)
    assert np.array_equal(splits[2], rows(problem, 0)[2]) and all(
        map(np.array_equal, splits, rows(again, seed))
    )
    assert groups is None or sum(groups[split].nunique() for split in splits) == groups.nunique()


CLASSES = np.repeat([0, 1, 2], [160, 20, 20])


@pytest.mark.parametrize("y", [CLASSES, CLASSES[:, None] * 1.0, np.eye(3)[CLASSES]])
def test_each_replicate_has_a_fresh_split_with_every_class_in_its_share(y):
    problem = Problem(regressor, (np.arange(200), y))
    drawn = [rows(problem, seed) for seed in range(20)]
    assert len({tuple(validation) for _, validation, _ in drawn}) == 20
    assert {tuple(np.bincount(CLASSES[x])) for _, *held_out in drawn for x in held_out} == {
        (24, 3, 3)
    }


def test_given_splits_are_kept():
    x = np.arange(100)
    problem = Problem(regressor, (x, x), validation=(x + 100, x))
    assert (
        all(map(np.array_equal, rows(problem, 1), rows(problem, 2)))
        and len(problem.test.data[0]) == 15
    )
    problem = Problem(regressor, (x, x), test=(x + 100, x))
    assert [len(x) for x in rows(problem, 3)] == [85, 15, 100] and rows(problem, 3)[2].min() == 100


@pytest.mark.parametrize("name", ["breast-cancer", "diabetes", "table.csv"])
def test_preprocessing_is_fitted_on_each_replicates_training_rows(name, tmp_path):
    options = {}
    if name == "table.csv":
        table = pd.DataFrame(np.random.default_rng(0).lognormal(size=(60, 2)), columns=["a", "y"])
        # A level and a gap that some training splits lack.
        table["b"], table["c"] = ["rare", *"xy" * 29, "x"], [None, *table.a[1:] * 2]
        name, options = tmp_path / name, {"target": "y"}
        table.to_csv(name, index=False)
    problem = loading.load(name, **options)
    for seed in range(12):
        train, validation, *_ = rows(problem, seed)
        assert (train[:, 0].mean(), train[:, 0].std()) == pytest.approx((0, 1), abs=1e-5)
        assert abs(validation[:, 0].mean()) > 1e-5 and train.shape == problem.train.data[0].shape


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [1, 2]}, "one value for each of the 20"),
        ({"groups": [1, 2] * 10}, "2 groups are too few"),
        ({"groups": [*range(19), None]}, "no value for example 19"),
        ({"groups": range(20), "validation": (CLASSES,), "test": (CLASSES,)}, "here it makes none"),
    ],
)
def test_wrong_groups_are_explained(options, message):
    with pytest.raises(KoptError, match=message):
        Problem(regressor, (np.ones(20), np.ones(20)), **options)
