"""Numbers and dates come back from the ways that people spell them."""

import datetime

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kopt.experiments import KoptError
from kopt.experiments.problems.tables import columns


def parse(cells, decimal=None, dates=None):
    return columns.parse(pd.DataFrame({"x": cells}, dtype="string"), ",", decimal, dates)["x"]


@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=8),
    st.sampled_from([(".", ""), (".", ","), (".", "'"), (",", ""), (",", "."), (",", "\u00a0")]),
    st.sampled_from(["{}", " {} ", "{} €", "{}%"]),
)
def test_amounts_need_no_hint(cents, marks, frame):
    spelling = str.maketrans({".": marks[0], ",": marks[1]})
    cells = [frame.format(f"{x / 100:,.2f}".translate(spelling)) for x in cents]
    assert parse(cells).tolist() == pytest.approx([x / 100 for x in cents], rel=1e-14)


@given(st.lists(st.floats(-1e100, 1e100), min_size=1, max_size=8))
def test_floats_come_back_as_python_wrote_them(numbers):
    assert parse([*map(repr, numbers), "N/A"]).tolist()[:-1] == pytest.approx(numbers, rel=1e-14)


@given(
    st.lists(
        st.dates(datetime.date(1700, 1, 1), datetime.date(2200, 1, 1)), min_size=1, max_size=8
    ),
    st.sampled_from(["%Y-%m-%d", "%d %b %Y", "%B %d, %Y", "%d.%m.%Y", "%m/%d/%Y"]),
)
def test_dates_are_read_right_or_called_ambiguous(days, spelling):
    cells = [day.strftime(spelling) for day in days]
    try:
        found = parse(cells)
    except KoptError as error:
        assert "ambiguous" in str(error) and all(day.day <= 12 for day in days)
        found = parse(cells, dates="day-first" if spelling.startswith("%d") else "month-first")
    assert [x.date() for x in found] == days
