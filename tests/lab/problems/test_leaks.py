"""Nothing reaches a table's validation rows that would flatter the model."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kopt.experiments import KoptError
from kopt.experiments.api import loading
from kopt.experiments.problems.resampling import Timeline


def visits():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": rng.integers(0, 40, 300), "pulse": rng.normal(70, 9, 300)})
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 90, 300), "D")
    return frame.assign(ward=rng.integers(0, 12, 300), ill=frame.id % 2)


def parts(problem, seed=1):
    """The rows of the training, stopping, validation and test splits."""
    train, validation, stopping = problem.rows(problem.pool.resampler, seed)
    return train, stopping, validation, problem.pool.resampler.test


def is_apart(values, problem):
    sets = [set(np.asarray(values)[rows]) for rows in parts(problem)]
    return all(sets) and not any(a & b for a, b in itertools.combinations(sets, 2))


@pytest.mark.parametrize("name", ["id", "Patient No", "customerId", "subject"])
def test_a_repeating_id_groups_the_rows_and_the_notes_say_so(name):
    frame = visits().rename(columns={"id": name})
    problem = loading.load(frame, target="ill")
    assert is_apart(frame[name], problem) and f"40 groups by {name!r}" in " ".join(problem.notes)
    assert name not in [x.name for x in problem.table.features]
    assert is_apart(frame[name], loading.load(frame, target="ill", drop=name))
    assert not is_apart(frame[name], loading.load(frame, target="ill", keep=name))


def test_an_index_that_is_measured_and_a_title_with_total_in_it_are_data():
    frame = visits().rename(columns={"id": "heat_index"})
    frame["film"] = [*["Up", "Heat"] * 149, "Up", "Total Recall"]
    table = loading.load(frame, target="ill").table
    assert table.groups is None and len(table.target.values) == 300
    assert {x.name: x.kind for x in table.features}["heat_index"] == "numeric"


def test_a_given_group_and_identical_rows_both_stay_together():
    frame = visits().drop(columns="id")
    frame = pd.concat([frame, frame[:80]], ignore_index=True)
    frame["row"] = frame.index
    assert is_apart(frame.pulse, loading.load(frame, target="ill"))
    problem = loading.load(frame, target="ill", group="ward")
    assert is_apart(frame.ward, problem) and is_apart(frame.pulse, problem)


def test_rows_that_repeat_for_want_of_values_are_split_as_any_others():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 2, (400, 3)), columns=["a", "b", "y"])
    assert [len(x) for x in parts(loading.load(frame, target="y"))] == [220, 60, 60, 60]


def test_the_past_trains_and_the_future_scores():
    frame = visits()
    problem = loading.load(frame, target="ill", time="day")
    for earlier, later in itertools.pairwise(parts(problem)):
        assert frame.day[earlier].max() < frame.day[later].min()
    assert sum(map(len, parts(problem))) == 300 and len(parts(problem)[0]) > 150


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 50)), min_size=1), st.booleans())
def test_a_timeline_divides_no_moment_or_group(rows, is_grouped):
    times, groups = np.transpose(rows)
    try:
        timeline = Timeline(times, groups if is_grouped else None, "day")
    except KoptError:
        assert is_grouped or len(set(times)) < 4
        return
    splits = [*timeline.set_aside(None, 0), timeline.draw(0)[1], timeline.test]
    for earlier, later in itertools.combinations(splits, 2):
        assert times[earlier].max() < times[later].min()
        assert not (is_grouped and set(groups[earlier]) & set(groups[later]))


@pytest.mark.parametrize(
    ("target", "copy"),
    [("pulse", lambda x: (x.pulse / 60).round(5)), ("ill", lambda x: x.ill.map({0: "n", 1: "y"}))],
)
def test_a_copy_of_the_target_is_left_out(target, copy):
    problem = loading.load(visits().assign(other=copy), target=target)
    assert "other (a copy of the target)" in " ".join(problem.notes)
