"""Whatever a trial measured comes back from a real MLflow database, and from the spool."""

import dataclasses
import math
import shutil
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kopt.experiments.errors import StoreError
from kopt.experiments.records import Entry, Result, Run, Study, Trial
from kopt.experiments.storage import archive
from kopt.experiments.storage.client import Client
from kopt.experiments.storage.runs import MlflowStorage
from kopt.experiments.storage.spool import Spooled
from support.memory import MemoryStorage

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=12)
NUMBERS = st.floats(allow_infinity=False).map(lambda x: x + 0.0)
VALUES = st.none() | st.booleans() | st.integers() | st.floats(0, 1) | st.lists(TEXT, max_size=2)


@st.composite
def runs(draw):
    epochs = draw(st.integers(1, 4))
    curves = {
        name: draw(st.lists(NUMBERS, min_size=length, max_size=length))
        for name, length in {"val_loss": epochs + 1, "grad_norm": epochs}.items()
    }
    result = Result(
        draw(st.fixed_dictionaries({"beta_1": VALUES, "exclude_layers": VALUES})),
        curves,
        {"test_loss": draw(NUMBERS)},
        {"compiled_as": draw(TEXT)},
        draw(st.booleans()),
    )
    entry = Entry("key", draw(TEXT), draw(TEXT), draw(st.just("full") | st.integers(1)), "step")
    trial = Trial("final", draw(st.integers(0, 99)), {"learning_rate": draw(st.floats(0, 9))})
    return Run(uuid.uuid4().hex, entry, trial, result, draw(TEXT))


def same(a, b):
    """NaN equals NaN, and the order of keys is of no account."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list):
        return len(a) == len(b) and all(map(same, a, b))
    return a == b or (math.isnan(a) and math.isnan(b))


@pytest.fixture(scope="module")
def store(empty_database, tmp_path_factory):
    return Client(f"sqlite:///{shutil.copy(empty_database, tmp_path_factory.mktemp('store'))}")


@settings(max_examples=25)
@given(run=runs())
def test_a_run_is_read_back_as_it_was_logged(store, run):
    experiment, study = store.experiment("any"), Study(run.key, "any", 1, 1, 99, ["key"], None, "")
    MlflowStorage(store, experiment, study, run.key).add(run)
    (read,) = archive.runs_of(store, experiment, study)
    assert (read.key, read.entry, read.trial, read.code) == (
        run.key,
        run.entry,
        run.trial,
        run.code,
    )
    another = dataclasses.replace(study, key="another")
    found = MlflowStorage(store, experiment, another, run.key).find(run)
    assert same(dataclasses.asdict(found), dataclasses.asdict(run.result))


class Refuses(MemoryStorage):
    def add(self, run):
        raise StoreError


@settings(max_examples=25)
@given(run=runs())
def test_a_refused_run_waits_in_the_spool_until_it_is_stored(tmp_path_factory, run):
    folder = tmp_path_factory.mktemp("spool")
    with pytest.raises(StoreError):
        Spooled(Refuses(), folder).add(run)
    storage = Spooled(MemoryStorage(), folder)
    assert same(dataclasses.asdict(storage.find(run)), dataclasses.asdict(run.result))
    assert storage.add(run) == run and not list(folder.glob("unlogged/*"))
