"""Users' tables: every way of saving one gives the clean file's problem, or a reason."""

import pickle

import numpy as np
import pandas as pd
import pytest
from kopt.experiments import KoptError, problems
from kopt.experiments.problems.tables import reading


def customers(rows=60):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "customer_id": rng.permutation(rows) + 500,
            "income": rng.uniform(500, 5000, rows).round(2),
            "visits": rng.integers(0, 30, rows),
            "city": rng.choice(["Köln", "New York, NY", 'The "Hague"'], rows),
            "joined": pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 900, rows), "D"),
            "Churned": rng.choice(["yes", "no"], rows),
        }
    )
    frame.loc[[3, 9, 20, 31], "income"] = np.nan
    frame.loc[5, "Churned"] = None
    return frame


def text(frame=None, **options):
    return (customers() if frame is None else frame).to_csv(**{"index": False} | options)


def load(tmp_path, content, name="table.csv", target="Churned", **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return problems.load(tmp_path / name, target=target, **options)


def contents(problem):
    return [split.fingerprint(1) for split in (problem.train, problem.validation, problem.test)]


def test_it_says_what_it_inferred_and_fits_on_the_training_rows(tmp_path):
    problem = load(tmp_path, text(), target="churned")
    assert problem.notes == (
        "Task: predict 'Churned', classification with 2 classes.",
        "Categorical columns: city.",
        "Numeric columns: income, visits.",
        "Date columns: joined.",
        "Columns left out: customer_id (ID-like).",
        "Rows left out for a missing target: 1.",
    )
    visits = problem.train.data[0][:, -1]
    assert (visits.mean(), visits.std()) == pytest.approx((0, 1), abs=1e-6)
    every = np.concatenate(
        [split.data[0] for split in (problem.train, problem.validation, problem.test)]
    )
    assert every.shape == (59, 2 + 1 + 4 + 5) and every[:, 5].sum() == 4


SAVED = {
    "semicolons and decimal commas": lambda: text(sep=";", decimal=","),
    "quoted decimal commas": lambda: text(decimal=","),
    "tabs": lambda: text(sep="\t"),
    "a byte-order mark and CRLF": lambda: "\ufeff" + text(lineterminator="\r\n"),
    "blank rows": lambda: "\n" + text().replace("\n", "\n\n,,,,,\n", 7) + "\n\n",
    "a title": lambda: "Customers, 2021 to 2023\nExported today\n\n" + text(sep=";"),
    "a padded title": lambda: "Churned,,,,,\n,,,,,\n" + text(),
    "mixed line ends": lambda: text().replace("\n", "\r\n", 5),
    "another order of columns": lambda: text(customers().iloc[:, ::-1]),
    "an index": lambda: text(index=True),
    "thousands and currency": lambda: text(float_format="${:,.2f}".format),
    "day-first dates": lambda: text(date_format="%d.%m.%Y"),
    "month-first dates": lambda: text(date_format="%m/%d/%y"),
    "named months": lambda: text(date_format="%b %d, %Y"),
    "NA and letter case": lambda: text(na_rep="N/A").replace("yes", " YES", 9),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it_equals_the_clean_one(tmp_path, how):
    assert contents(load(tmp_path, SAVED[how]())) == contents(load(tmp_path, text()))


def test_parquet_and_a_name_like_a_pattern(tmp_path):
    (tmp_path / "a1.csv").write_text("other,file\n")
    clean = contents(load(tmp_path, text(), "a[1].csv"))
    assert contents(load(tmp_path, customers().to_parquet(), "a.PARQUET")) == clean


def test_the_task_is_inferred_and_can_be_overridden(tmp_path):
    frame = customers().assign(stars=np.arange(60) % 5)
    assert "regression" in load(tmp_path, text(frame), target="income").notes[0]
    assert "5 classes" in load(tmp_path, text(frame), target="stars").notes[0]
    assert "regression" in load(tmp_path, text(frame), target="stars", task="regression").notes[0]


def with_cell(column, value):
    frame = customers().astype({column: object})
    frame.loc[10, column] = value
    return text(frame)


AMBIGUOUS_DATES = customers().assign(joined=[f"0{1 + i % 9}/1{i % 3}/2024" for i in range(60)])
AMBIGUOUS_NUMBERS = customers().assign(income=[f"{1 + i},{100 + i}" for i in range(60)])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (text, {"target": "chruned"}, "Did you mean Churned"),
        (text, {"target": None}, "--target.*income"),
        (text, {"task": "regression"}, "Regression needs numbers"),
        (text, {"target": "customer_id", "task": "classification"}, "too many"),
        (lambda: text(customers().assign(Churned="no")), {}, "single value"),
        (lambda: text(customers().head(12)), {}, "11 rows .* at least 20"),
        (lambda: with_cell("income", "-inf"), {}, "'income', row 11: '-inf' is infinite"),
        (lambda: with_cell("income", "12o0"), {}, "holds numbers, but row 11 has '12o0'"),
        (lambda: with_cell("joined", "2021-02-30"), {}, "row 11: '2021-02-30' is not a date"),
        (lambda: text(AMBIGUOUS_DATES), {}, "ambiguous. Give --dates"),
        (lambda: text(AMBIGUOUS_NUMBERS, sep=";"), {}, "'1,100' is ambiguous.*--decimal"),
        (lambda: text().replace("visits", "city"), {}, "two columns called 'city'"),
        (lambda: text().replace('"New York, NY"', "New York, NY", 1), {}, "without a name"),
        (lambda: text().encode("cp1252"), {}, "UTF-8"),
        (lambda: "", {}, "is empty"),
        (lambda: pickle.dumps(customers()), {"name": "a.parquet"}, "Can't read"),
        (lambda: pickle.dumps(customers()), {"name": "a.pkl"}, "must be CSV, TSV or Parquet"),
    ],
)
def test_a_table_that_cannot_be_used_says_why(tmp_path, content, options, message):
    with pytest.raises(KoptError, match=message):
        load(tmp_path, content(), **options)


def test_options_settle_what_is_ambiguous(tmp_path):
    frame = AMBIGUOUS_DATES.assign(income=AMBIGUOUS_NUMBERS.income)
    clean = frame.assign(
        income=frame.income.str.replace(",", "."),
        joined=pd.to_datetime(frame.joined, dayfirst=True),
    )
    settled = load(tmp_path, text(frame, sep=";"), decimal=",", dates="day-first")
    assert contents(settled) == contents(load(tmp_path, text(clean)))


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(reading.MAX_BYTES + 1)
    with pytest.raises(KoptError, match="the limit is 2 GiB"):
        problems.load(tmp_path / "huge.csv", target="y")
