"""`predict` answers for every row, and reads it by what training learned."""

import contextlib
import json
import shutil
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from kopt.experiments import KoptError, predict, train

HEADER = "member,humidity,rent,size,share,seen,city"
ROW = {"member": "True", "humidity": "80", "rent": "3200", "size": "1.5", "share": "40%"}
ROW |= {"seen": "03/02/2021 10:00", "city": "Köln"}


@pytest.fixture(scope="module")
def model(tmp_path_factory, empty_database):
    folder, rng = tmp_path_factory.mktemp("flats"), np.random.default_rng(0)
    frame = pd.DataFrame({"member": rng.random(300) < 0.5, "humidity": rng.integers(10, 96, 300)})
    frame["rent"], frame["size"] = (
        rng.integers(600, 4000, 300),
        rng.choice(["1.5", "2.5", "XL"], 300),
    )
    frame["share"] = [f"{x}%" for x in rng.integers(100, size=300)]
    frame["seen"] = pd.Timestamp("2021") + pd.to_timedelta(rng.integers(9000, size=300), "h")
    frame["city"] = rng.choice(["Köln", "Zürich", "Ulm"], 300)
    frame["y"] = frame.rent / 10 + 100 * frame.member + rng.normal(size=300)
    frame.to_csv(folder / "flats.csv", index=False, date_format="%d/%m/%Y %H:%M")
    shutil.copy(empty_database, folder / "mlflow.db")
    with contextlib.chdir(folder):
        train("flats.csv", "adam", target="y", epochs=2, save="model.keras", verbose=False)
    return folder / "model.keras"


def line(**changes):
    return ",".join((ROW | changes).values())


def answers(model, *lines, header=HEADER):
    (file := model.with_name("new.csv")).write_text("\n".join([header, *lines, ""]))
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = predict(model, file).prediction.tolist()
    return found, [str(x.message) for x in caught if x.category is UserWarning]


def test_other_spellings_of_the_same_row_get_its_answer(model):
    others = [{"member": x} for x in ("yes", "1", "t", "TRUE")] + [{"size": "1.50"}]
    others += [{"size": '"1,5"'}, {"rent": "$3200"}, {"share": "0.4"}, {"city": " KÖLN"}]
    others += [{"seen": "2021-02-03T10:00"}]
    found, said = answers(model, line(), *(line(**x) for x in others), line(member="no"))
    assert found[:-1] == pytest.approx([found[0]] * 11) and not said
    assert found[-1] != pytest.approx(found[0])


def test_every_row_gets_a_row_in_its_place(model):
    (first, other), _ = answers(model, line(), line(rent="900"))
    found, said = answers(model, ",,,,,,", line(), "", HEADER, line(rent="900"), "True", "")
    nan = pytest.approx(np.nan, nan_ok=True)
    assert found == [nan, pytest.approx(first), nan, nan, pytest.approx(other), nan]
    assert said == ["Rows without data, which get no prediction: 4 (first in row 2)."]


@pytest.mark.filterwarnings("ignore:Rows without data")
def test_so_does_each_of_a_sheet_and_of_a_dataframe(model):
    frame = pd.DataFrame([ROW, {}, ROW], index=[*"abc"])
    frame.to_excel(model.with_name("new.xlsx"), index=False)
    assert predict(model, frame).prediction.isna().to_dict() == {"a": False, "b": True, "c": False}
    assert predict(model, model.with_name("new.xlsx")).prediction.isna().tolist() == [0, 1, 0]


def test_what_it_could_not_use_is_counted_and_does_no_harm(model):
    odd = [{"rent": "3200000"}, {"seen": "03/02/2203 10:00"}, {"size": "XXL"}, {"humidity": ""}]
    found, said = answers(model, line(), *(line(**x) for x in odd), line(humidity="n/a"))
    assert all(0 < x < 1000 for x in found)
    far = "far from the values that the model knows, or in other units"
    assert said == [
        "Cells of 'humidity': 2 missing (first in row 6).",
        f"Cells of 'rent': 1 {far} (first in row 3).",
        f"Cells of 'seen': 1 {far} (first in row 4).",
        "Cells of 'size': 1 of no category that the model knows (first in row 5).",
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"humidity": "80%"}], "'humidity' holds numbers in %.*from plain numbers"),
        ([{"rent": "3.2K"}], "'rent' holds numbers in k"),
        ([{"share": "40"}], "'share' holds plain numbers.*from numbers in %"),
        ([{"rent": "3.200"}], "row 2: '3.200' is ambiguous.*--decimal"),
        ([{"seen": "2021-02-03T10:00+01:00"}], "UTC offset.*from dates in local time"),
        ([{"seen": "10:00"}], "holds times of day"),
        ([{"city": x} for x in ("KÃ¶ln", "ZÃ¼rich", "KÃ¶ln")], "no known category.*UTF-8"),
    ],
)
def test_what_would_take_a_guess_is_refused(model, rows, message):
    with pytest.raises(KoptError, match=message):
        answers(model, *(line(**x) for x in rows))


@pytest.mark.parametrize(
    ("content", "message"),
    [(lambda: " " * (2**26 + 1), "over 64 MiB"), (lambda: json.dumps([1]), "holds no table's")],
)
def test_a_model_with_a_huge_or_broken_encoding_is_refused(tmp_path, content, message):
    with zipfile.ZipFile(tmp_path / "a.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("kopt-table.json", content())
    with pytest.raises(KoptError, match=message):
        predict(tmp_path / "a.keras", Path("unread.csv"))
