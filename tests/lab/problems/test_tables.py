"""Users' tables: every way of saving one gives the clean file's problem, or a reason."""

import datetime
import gzip
import io
import pickle
import tracemalloc

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from kopt.experiments import KoptError
from kopt.experiments.api import loading
from kopt.experiments.tables.options import MAX_BYTES, MAX_ROWS
from pyarrow import parquet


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
    return loading.load(tmp_path / name, target=target, **options)


def contents(problem):
    return [split.fingerprint(1) for split in (problem.train, problem.validation, problem.test)]


def test_it_says_what_it_inferred_and_fits_on_the_training_rows(tmp_path):
    problem = load(tmp_path, text(), target="churned")
    assert problem.notes == (
        "Task: predict 'Churned', classification with 2 classes.",
        "Rows used: 59. Rows left out: 1 with an empty 'Churned' (first in row 7).",
        "Columns left out: customer_id (ID-like). --keep uses one anyway.",
        *problem.notes[3:],
    )
    frame = customers().dropna(subset="Churned")
    assert problem.notes[-3:-1] == (
        f"Column income: numbers from {frame.income.min()} to {frame.income.max()}; 4 missing.",
        f"Column joined: dates from {frame.joined.min().date()} to {frame.joined.max().date()}.",
    )
    assert f"most often {frame.city.mode()[0]} (" in problem.notes[4]
    visits = problem.train.data[0][:, -1]
    assert (visits.mean(), visits.std()) == pytest.approx((0, 1), abs=1e-6)
    every = np.concatenate([split.data[0] for split in problem.splits(0)])
    assert every.shape == (59, 3 + 2 + 5 + 1) and every[:, 4].sum() == 4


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
    "Windows-1252": lambda: text(float_format="{} €".format).encode("cp1252"),
    "UTF-16": lambda: text(sep="\t").encode("utf-16"),
    "Excel's line that names the separator": lambda: "sep=;\n" + text(sep=";"),
    "backslashes before quotes": lambda: text().replace('""Hague""', '\\"Hague\\"'),
    "a footer and a comment": lambda: text().replace("\n", "\n# so far\n", 3) + "Source: us\n",
    "two exports joined": lambda: text(customers()[:30]) + text(customers()[30:]),
    "a row of totals": lambda: text() + "Total,1,2,,,60\n",
    "Excel's errors": lambda: text(customers().fillna({"Churned": ""}), na_rep="#DIV/0!"),
    "month-first dates": lambda: text(date_format="%m/%d/%y"),
    "named months": lambda: text(date_format="%b %d, %Y"),
    "NA and letter case": lambda: text(na_rep="N/A").replace("yes", " YES.", 9),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it_equals_the_clean_one(tmp_path, how):
    assert contents(load(tmp_path, SAVED[how]())) == contents(load(tmp_path, text()))


def test_parquet_and_a_name_like_a_pattern(tmp_path):
    (tmp_path / "a1.csv").write_text("other,file\n")
    clean = contents(load(tmp_path, text(), "a[1].csv"))
    assert contents(load(tmp_path, customers().to_parquet(), "a.PARQUET")) == clean
    assert contents(load(tmp_path, gzip.compress(text().encode()), "a.csv.gz")) == clean
    assert contents(loading.load(customers(), target="Churned")) == clean


def test_a_workbook_and_its_sheets(tmp_path):
    def workbook(**sheets):
        with pd.ExcelWriter(file := io.BytesIO(), engine="openpyxl") as writer:
            for name, frame in sheets.items():
                frame.to_excel(writer, sheet_name=name, startrow=2, index=False, na_rep="n/a")
        return file.getvalue()

    clean, notes = contents(load(tmp_path, text())), pd.DataFrame({"note": ["Hello"]})
    assert contents(load(tmp_path, workbook(About=notes, Data=customers()), "a.xlsx")) == clean
    both = workbook(Old=customers()[:30], New=customers())
    assert contents(load(tmp_path, both, "a.xlsx", sheet="new")) == clean
    with pytest.raises(KoptError, match=r"Old, New\. Give --sheet"):
        load(tmp_path, both, "a.xlsx")


@pytest.mark.parametrize("as_parquet", [False, True])
def test_typed_columns_keep_their_types(tmp_path, as_parquet):
    frame = pd.DataFrame({"dose": np.arange(200) + 1.375, "pair": ["2,5", "7,5"] * 100})
    frame["ward"] = pd.Categorical(np.arange(200) % 3 * 10)
    frame["code"] = pd.Categorical((np.arange(200) % 40).astype(str))
    source = tmp_path / "a.parquet" if as_parquet else frame
    frame.to_parquet(tmp_path / "a.parquet")
    table = loading.load(source, target="code").table
    assert [x.kind for x in table.features] == ["numeric", "categorical", "categorical"]
    assert table.features[0].values[0] == 1.375 and len(table.target.keys) == 40


def test_decimal_commas_everywhere(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 3)).round(2), columns=[*"abc"])
    table = load(tmp_path, text(frame, sep=";", decimal=","), target="c").table
    assert np.array_equal(np.transpose([x.values for x in [*table.features, table.target]]), frame)


def test_a_measured_column_needs_no_name(tmp_path):
    table = load(
        tmp_path, text(customers().set_index("income").rename_axis(None), index=True)
    ).table
    assert "unnamed column 1" in [x.name for x in table.features]


def test_sums_of_other_rows_are_left_out_with_or_without_a_label(tmp_path):
    frame = customers()[["city", "income", "visits"]].dropna()
    halves = frame[:30], frame[30:]
    sums = [x.sum(numeric_only=True).to_frame().T for x in (*halves, frame)]
    rows = [halves[0], sums[0].assign(city="Subtotal"), halves[1], sums[1].assign(city="Subtotal")]
    problem = load(tmp_path, text(pd.concat([*rows, sums[2]])), target="income")
    assert contents(problem) == contents(load(tmp_path, text(frame), target="income"))
    assert "Rows left out: 3 sums of other rows (first in row 32)" in problem.notes[1]


def test_a_class_called_na_is_asked_about_and_can_be_kept(tmp_path):
    content = text(customers().assign(Churned=["EMEA", "NA", "APAC"] * 20))
    with pytest.raises(KoptError, match=r"row 3: 'NA' may be a class.*--categorical"):
        load(tmp_path, content)
    assert len(load(tmp_path, content, categorical="churned").table.target.keys) == 3
    signs = load(tmp_path, text(customers().assign(Churned=["+", "-"] * 30)))
    assert list(signs.table.target.labels) == ["+", "-"]


def test_columns_can_be_dropped_kept_or_made_categories(tmp_path):
    content = with_cell("income", "lots")
    options = {"drop": ["Income"], "keep": "customer_id", "categorical": ["visits"]}
    kinds = {x.name: x.kind for x in load(tmp_path, content, **options).table.features}
    assert kinds.items() >= {"customer_id": "numeric", "visits": "categorical"}.items()
    assert "income" not in kinds
    assert len(load(tmp_path, text(sep="^"), separator="^").table.features) == 4


def test_the_task_is_inferred_and_can_be_overridden(tmp_path):
    frame = customers().assign(stars=np.arange(60) % 5)
    assert "regression" in load(tmp_path, text(frame), target="income").notes[0]
    assert "5 classes" in load(tmp_path, text(frame), target="stars").notes[0]
    assert "regression" in load(tmp_path, text(frame), target="stars", task="regression").notes[0]


def with_cell(column, value):
    frame = customers().astype({column: object})
    frame.loc[10, column] = value
    return text(frame)


PLAIN = text(customers().assign(city=["Rom", "Rom", "Ulm", *["Rom"] * 50, "Zug", *["Rom"] * 6]))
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
        (lambda: with_cell("income", "-inf"), {}, "'income', row 12: '-inf' is infinite"),
        (lambda: with_cell("income", "12o0"), {}, "holds numbers, but row 12 has '12o0'"),
        (lambda: with_cell("joined", "2021-02-30"), {}, "row 12: '2021-02-30' is not a date"),
        (lambda: text(AMBIGUOUS_DATES), {}, "ambiguous. Give --dates"),
        (lambda: text(AMBIGUOUS_NUMBERS, sep=";"), {}, "'1,100' is ambiguous.*--decimal"),
        (lambda: text().replace("visits", "city"), {}, "two columns called 'city'"),
        (lambda: text().replace('"New York, NY"', "New York, NY", 1), {}, "without a name"),
        (lambda: text(header=False), {}, "header of table.csv seems to be missing"),
        (lambda: with_cell("city", "X").replace(",X,", ',"X,'), {}, "'city', row 12 .* a quote"),
        (lambda: with_cell("city", "X").replace(",X,", ","), {}, "Row 12 .* 5 of the 6 fields"),
        (lambda: PLAIN.replace(",Ulm", ',"Ulm').replace(",Zug", ',Zug"'), {}, "row 4 .* a quote"),
        (text, {"drop": "vists"}, "Did you mean visits"),
        (text, {"time": "city"}, "--time needs dates or numbers"),
        (lambda: b"\0\1" * 99, {}, "isn't text"),
        (text, {"name": "a.xlsx"}, "Can't read a.xlsx"),
        (lambda: "", {}, "is empty"),
        (lambda: pickle.dumps(customers()), {"name": "a.parquet"}, "Can't read"),
        (lambda: pickle.dumps(customers()), {"name": "a.pkl"}, "must be CSV, TSV, Parquet"),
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
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(KoptError, match="the limit is 2 GiB"):
        loading.load(tmp_path / "huge.csv", target="y")


def test_a_parquet_file_is_refused_from_its_metadata(tmp_path):
    content = bytearray(pd.DataFrame({"y": np.zeros(MAX_ROWS + 1, "int8")}).to_parquet())
    # Its data are ruined, so reading any would be another error.
    content[4:200] = bytes(196)
    with pytest.raises(KoptError, match="10,000,001 rows; the limit is"):
        load(tmp_path, bytes(content), "a.parquet", target="y")


def test_a_spreadsheets_counts_of_days_are_dates_or_else_a_question(tmp_path):
    days, path = np.arange(44_000, 44_300, 7), tmp_path / "days.csv"
    frame = pd.DataFrame({"start_date": days, "joined": days[::-1] + 3, "y": days % 2})
    frame.to_csv(path, index=False)

    def kinds(source, **options):
        found = loading.load(source, target="y", **options).table.features
        return [(x.kind, x.values.min()) for x in found]

    with pytest.raises(KoptError, match=r"'joined'.*2020-06-21.*--dates serial.*--keep 'joined'"):
        kinds(path)
    assert kinds(path, dates="serial") == [("date", 18_434), ("date", 18_431)]
    assert kinds(path, keep="joined") == [("numeric", 44_003), ("date", 18_431)]
    assert kinds(frame) == [("numeric", 44_003), ("numeric", 44_000)]


def test_typed_and_declared_categories_are_never_merged(tmp_path):
    frame = customers().assign(city=["Bonn", "BONN", "bonn", "Ulm"] * 15)
    tables = [
        loading.load(frame.astype({"city": "category"}), target="Churned"),
        load(tmp_path, text(frame), categorical="city"),
        load(tmp_path, text(frame)),
    ]
    assert [len(x.table.features[0].keys) for x in tables] == [4, 4, 2]


def test_categories_that_get_no_input_are_mentioned():
    frame = pd.DataFrame(
        {"street": [f"street {i % 150}" for i in range(600)], "y": np.arange(600.0)}
    )
    assert "only the 100 commonest get an input" in loading.load(frame, target="y").notes[-1]


def test_whole_numbers_that_thin_out_are_a_question():
    frame = customers(200).assign(visits=np.random.default_rng(0).poisson(1, 200))
    with pytest.raises(KoptError, match=r"as counts do\. Give --task regression"):
        loading.load(frame, target="visits")
    assert loading.load(frame, target="visits", task="regression").notes[0].endswith("regression.")


def test_rs_row_names_are_no_feature(tmp_path):
    frame = customers().assign(rownames=np.sort(np.random.default_rng(0).permutation(400)[:60]))
    assert contents(load(tmp_path, text(frame))) == contents(load(tmp_path, text()))


def test_a_workbooks_merged_cells_and_far_formats(tmp_path):
    frame = customers().sort_values("city")
    frame.set_index(["city", "visits"]).to_excel(tmp_path / "a.xlsx")
    book = openpyxl.load_workbook(tmp_path / "a.xlsx")
    assert book.active.merged_cells.ranges
    for far in ("XFD2", "A1048576"):
        book.active[far].number_format = "0.0"
    book.save(tmp_path / "a.xlsx")
    found = loading.load(tmp_path / "a.xlsx", target="Churned")
    assert contents(found) == contents(load(tmp_path, text(frame)))
    assert "empty (" not in found.notes[1]


def test_text_among_a_workbooks_numbers_is_read_as_in_a_text_file(tmp_path):
    frame = customers().assign(visits=[*range(900, 959), "1.129"])
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    with pytest.raises(KoptError, match=r"row 61: '1.129' is ambiguous"):
        loading.load(tmp_path / "a.xlsx", target="Churned")


def test_a_folder_as_spark_writes_it(tmp_path):
    frame = customers().astype({"joined": "datetime64[us]"})
    frame.loc[7, "joined"] = datetime.datetime(9999, 12, 31)
    (folder := tmp_path / "customers").mkdir()
    for i, part in enumerate((frame[:25], frame[25:])):
        table = pa.Table.from_pandas(part, preserve_index=False).replace_schema_metadata()
        options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
        parquet.write_table(table, folder / f"part-{i}.snappy.parquet", **options)
    for name in ("_SUCCESS", ".part-0.snappy.parquet.crc"):
        (folder / name).write_text("")
    frame.loc[7, "joined"] = None
    assert contents(loading.load(folder, target="Churned")) == contents(load(tmp_path, text(frame)))


@pytest.mark.parametrize(("part", "message"), [(b"1,2\n", "rows; the limit"), (b"1,2,", "16 MiB")])
def test_a_small_file_that_unpacks_to_too_much_is_refused_in_little_memory(tmp_path, part, message):
    tracemalloc.start()
    try:
        with pytest.raises(KoptError, match=message):
            load(tmp_path, gzip.compress(part * 2**20) * 450, "a.csv.gz", target="y")
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("row", [0, 1, 2, 3])
def test_one_huge_cell_moves_no_other_input_and_its_row_is_named(row):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["x", "y"])
    clean = loading.load(frame, target="y")
    at = [*clean.rows(clean.pool.resampler, 0), clean.pool.resampler.test][row][0]
    frame.loc[at, "x"] = 999_999
    spoilt = loading.load(frame, target="y")
    assert f"1 far from the rest (first in row {at + 1})" in spoilt.notes[-1]
    gaps = [a.data[0] - b.data[0] for a, b in zip(clean.splits(0), spoilt.splits(0), strict=True)]
    *others, own = np.sort(np.abs(np.concatenate(gaps)).ravel())
    assert max(others) < 0.1 and own < 4


def test_the_few_amounts_in_a_column_of_zeros_are_not_strays():
    gains = np.zeros(4000)
    gains[::80] = np.geomspace(10, 50_000, 50).round()
    frame = pd.DataFrame({"gain": gains, "y": np.random.default_rng(0).normal(size=4000)})
    x = loading.load(frame, target="y").train.data[0]
    assert len(np.unique(x)) > 20 and "far from" not in loading.load(frame, target="y").notes[-1]
