"""Numbers and dates come back from the ways that people spell them."""

import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kopt.experiments import KoptError
from kopt.experiments.tables import dates as days_since_1970
from kopt.experiments.tables.layout import Cells
from kopt.experiments.tables.options import Options
from kopt.experiments.tables.parsing import Parser


def column(cells, separator=",", **options):
    columns = {"x": pd.Series(cells, dtype="string")}
    table = Cells("table", columns, np.arange(len(cells)) + 2, separator=separator)
    return Parser(table, Options(**options)).parse(columns, {})["x"]


def parse(cells, **options):
    found = column(cells, **options)
    if found.kind == "date":
        return [days_since_1970.as_text(x) if x == x else None for x in found.values]
    assert found.kind == "numeric"
    return found.values.tolist()


@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=8),
    st.sampled_from([(".", ""), (".", ","), (".", "'"), (",", ""), (",", "."), (",", "\u00a0")]),
    st.sampled_from(["{}", " {} ", "{} €", "{} kg", "R$ {}", "CHF {}", "₹{}"]),
)
def test_amounts_need_no_hint(cents, marks, frame):
    spelling = str.maketrans({".": marks[0], ",": marks[1]})
    cells = [frame.format(f"{x / 100:,.2f}".translate(spelling)) for x in cents]
    assert parse(cells) == pytest.approx([x / 100 for x in cents], rel=1e-14)


@given(st.lists(st.floats(-1e100, 1e100), min_size=1, max_size=8))
def test_floats_come_back_as_python_wrote_them(numbers):
    assert parse([*map(repr, numbers), "N/A"])[:-1] == pytest.approx(numbers, rel=1e-14)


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
    assert found == [str(day) for day in days]


NUMBERS = [f"{x}.5" for x in range(30)]
NAN = pytest.approx(np.nan, nan_ok=True)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["12.5%", "0.25", "(3%)"], {}, [0.125, 0.25, -0.03]),
        (["$242,980", "$1,500"], {}, [242980, 1500]),
        (["90.5 square feet", "70 square feet"], {}, [90.5, 70]),
        (["36 months", "1 month"], {}, [36, 1]),
        (["1.5", "#REF!", "Not available", "None", "n.d."], {}, [1.5, NAN, NAN, NAN, NAN]),
        (["870", "2.400"], {"decimal": ","}, [870, 2400]),
        (["3.125", "7.375"], {}, [3.125, 7.375]),
        (["31/12/49", "01/02/88", "13/03/02"], {}, ["1949-12-31", "1988-02-01", "2002-03-13"]),
        (["13 Jan 55", "2 Feb 01"], {}, ["1955-01-13", "2001-02-02"]),
        (["21-11-30"], {"dates": "year-first"}, ["2021-11-30"]),
        (["2020-02-03", "9999-12-31", "0001-01-01"], {}, ["2020-02-03", None, None]),
        (["14.02.2020", "31.12.9999"], {}, ["2020-02-14", None]),
    ],
)
def test_what_has_one_reading_gets_it(cells, options, expected):
    assert parse(cells, **options) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*NUMBERS, ">100", "<0.1"], "row 32 has '>100'.*--categorical"),
        (["0", "1", "2", "3+"], "row 5 has '3\\+'.*--categorical"),
        ([f"{x} kg" for x in NUMBERS] + ["3 lb"], "row 32 has '3 lb'"),
        ([*NUMBERS, "12o"], "row 32 has '12o'"),
        ([*NUMBERS, *["pending"] * 60], "row 32 has 'pending'"),
        (["50%", "25"], "row 3: '25' stands among percentages"),
        (["1.5", "2.5", "3,5"], "row 4: '3,5' stands among decimal points"),
        (["R$ 1.870", "R$ 2.401"], "row 2.*is ambiguous"),
        (["870", "2.400"], "row 3: '2.400' is ambiguous.*--decimal"),
        (["21-11-30", "22-01-15"], "row 2.*--dates year-first"),
        (["3.1.10", "3.11.12"], "row 2.*--categorical"),
    ],
)
def test_what_has_several_is_refused_with_its_column_and_row(cells, message):
    with pytest.raises(KoptError, match=f"Column 'x'.*{message}"):
        column(cells)


@pytest.mark.parametrize(
    "cells", [["01067", "80331"], ["A1", "B22"], ["1st", "2nd", "3rd"], ["1" * 19, "1" * 18 + "2"]]
)
def test_codes_are_categories(cells):
    assert list(column(cells).labels) == cells


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["AA", "Aa", "aa"], ["AA", "Aa", "aa"]),
        (["AaBb"] * 50 + ["aabb"], ["AaBb", "aabb"]),
        (["Co", "CO", "mW", "MW"], ["CO", "Co", "MW", "mW"]),
        (["010", "0010", "10.0", "V10"], ["0010", "010", "10.0", "V10"]),
        (["NY"] * 20 + ["ny", "CA"], ["CA", "NY"]),
        (["New York", "new  york", "New York", "NO", "no", "no"], ["New York", "no"]),
    ],
)
def test_only_slips_are_merged_and_the_notes_say_so(cells, expected):
    found = column(cells)
    assert list(found.labels) == expected
    assert ("taken for slips" in found.summary()) == (len({*cells}) > len(expected))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"{x}K" for x in NUMBERS] + ["985"], "numbers in 'k', but row 32 has '985'"),
        ([f"{x} CR" for x in NUMBERS[:20]] + NUMBERS[20:], "numbers in 'cr', but row 22"),
        (["950", "870", "1.129"], "'1.129' is ambiguous"),
        ([f"2020-01-{x}" for x in range(10, 30)] + ["08:30"], "'08:30' is not a date"),
    ],
)
def test_no_suffix_or_mark_is_cut_off(cells, message):
    with pytest.raises(KoptError, match=message):
        column(cells)


@pytest.mark.parametrize("spelling", ["%b %Y", "%B %Y", "%m.%Y", "%m/%Y", "%Y-%m", "%b-%Y"])
def test_months_are_dates(spelling):
    months = [datetime.date(2010, 1, 1), datetime.date(1999, 12, 1)]
    assert parse([x.strftime(spelling) for x in months]) == [*map(str, months)]


def test_times_of_day_are_shares_of_a_day():
    found = column(["06:00", "6:00 PM", "12:00:00"])
    assert (found.values.tolist(), found.summary()) == ([0.25, 0.75, 0.5], "times of day")
