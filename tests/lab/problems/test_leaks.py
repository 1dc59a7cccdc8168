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


def experiment(repeats, outcome):
    """Each dose is given twice, as a number and as a name, in each of two regions."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame([(d, r) for d in range(10) for r in "ns"] * repeats, columns=["d", "r"])
    frame["name"] = frame.d.map("dose {}".format)
    return frame.assign(y=outcome(rng, frame.d))


@pytest.mark.parametrize(
    "outcome",
    [
        lambda rng, dose: (10 * dose + rng.normal(size=len(dose))).round(1),
        lambda rng, dose: rng.random(len(dose)) < (dose + 1) / 11,
    ],
)
def test_no_cell_of_a_designed_experiment_is_held_out(outcome):
    frame = experiment(20, outcome)
    problem = loading.load(frame, target="y")
    assert len(frame.iloc[parts(problem)[0]].groupby(["d", "r"])) == 20


def test_an_experiment_that_was_pasted_twice_keeps_its_copies_together():
    frame = pd.concat([experiment(5, lambda rng, dose: dose + rng.normal(size=len(dose)))] * 2)
    assert is_apart(frame.y, loading.load(frame, target="y"))


def test_patients_with_equal_rows_stay_separate_groups_however_their_ids_are_typed():
    frame = pd.DataFrame([(p, w) for p in range(40) for w in range(5)], columns=["p", "week"])
    frame["ill"] = (frame.p + frame.week) % 3 == 0
    frame["who"] = [f"{'pP'[w % 2]}at{p}" for p, w in zip(frame.p, frame.week, strict=True)]
    problem = loading.load(frame.drop(columns="p"), target="ill", group="who")
    assert is_apart(frame.p, problem) and [len(x) for x in parts(problem)] == [110, 30, 30, 30]


def test_equal_rows_at_other_times_are_all_used():
    frame = pd.DataFrame({"year": np.arange(200) // 2, "x": np.arange(200) % 90})
    problem = loading.load(frame.assign(y=frame.x**0.5 % 1), target="y", time="year")
    assert sum(map(len, parts(problem))) == 200
