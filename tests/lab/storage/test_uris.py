"""Secrets stay secret, odd folders work, and a failing store is explained."""

import os
import sqlite3
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kopt.experiments import KoptError
from kopt.experiments.storage import server, uris
from kopt.experiments.storage.client import Client

SECRETIVE = [
    "http://me@example.org:ZEBRA@127.0.0.1:{port}",
    "http://ZEBRA@127.0.0.1:{port}/mlflow",
    "http://127.0.0.1:{port}/?token=ZEBRA",
    "http://me:ZEBRA[ZEBRA@127.0.0.1:{port}",
    # A library takes what comes before the first of / # ? for the host, so that is loopback too.
    *(f"http://127.0.0.1:{{port}}{x}ZEBRA@127.0.0.1:{{port}}" for x in "/#?"),
    "me:ZEBRA@127.0.0.1:{port}",
    "mssql+pyodbc:///?odbc_connect=SERVER%3D127.0.0.1%3BPWD%3DZEBRA",
    "postgresql+absent://me:ZEBRA@127.0.0.1:{port}/runs",
    "nonsense://me:ZEBRA@127.0.0.1:{port}",
]


@pytest.mark.parametrize("uri", SECRETIVE)
def test_a_failing_uri_gives_no_secret_away(uri, tmp_path, monkeypatch, caplog, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    with pytest.raises(KoptError) as caught:
        Client(uri.format(port=server.free_port())).experiment("any")
    said = "".join([*traceback.format_exception(caught.value), caplog.text, *capfd.readouterr()])
    assert "zebra" not in said.lower() and not list(tmp_path.iterdir())


@given(
    st.lists(st.sampled_from([*"/#?[]@:=;&% ", "ZEBRA", "77"]), min_size=1).map("".join),
    st.sampled_from(["http://me:{}@host:80/x", "http://{}@host", "db://host/x?password={}"]),
)
def test_a_uri_is_shown_as_scheme_host_and_port_at_most(secret, form):
    allowed = ("http://host:80", "http://host", "db://host", "the http URI", "the db URI")
    assert uris.shown(form.format(secret)) in allowed


def test_a_servers_link_keeps_its_path_and_nothing_else():
    assert uris.address("https://me:a/b@host:8/mlflow/?token=x") == "https://host:8/mlflow"


@pytest.mark.parametrize("name", ["my project", "my%20project", "100% é"])
def test_the_default_store_and_its_artifacts_stay_in_their_folder(
    name, tmp_path, monkeypatch, empty_database
):
    home = tmp_path / name
    home.mkdir()
    (home / "mlflow.db").write_bytes(empty_database.read_bytes())
    monkeypatch.chdir(home)
    store = Client()
    run = store.start(store.experiment("any"), "run", {})
    assert store.attach(run, Path(__file__))
    assert list(tmp_path.iterdir()) == [home] and len(list(home.rglob("test_uris.py"))) == 1
    assert Client("mlflow.db").data(run).tags["mlflow.runName"] == "run"


def test_a_missing_driver_is_named_without_the_password(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymysql", None)
    with pytest.raises(KoptError, match="needs the module pymysql") as caught:
        Client("mysql+pymysql://me:hunter2@127.0.0.1:1/runs")
    assert "hunter2" not in str(caught.value)


@pytest.mark.slow
def test_a_locked_database_is_explained(folder):
    store = Client()
    other = sqlite3.connect("mlflow.db")
    other.execute("BEGIN IMMEDIATE")
    with pytest.raises(KoptError, match="Another program has locked") as caught:
        store.experiment("any")
    other.close()
    assert "INSERT" not in str(caught.value)


@pytest.mark.slow
def test_kopts_calls_start_no_telemetry_and_leave_the_environment_alone(folder):
    code = """
import os, socket
from kopt.experiments.storage.client import Client

def refuse(*args):
    os._exit(3)

socket.getaddrinfo = socket.socket.connect = refuse
store = Client()
store.end(store.start(store.experiment("any"), "run", {}))
from mlflow.telemetry import get_telemetry_client
assert get_telemetry_client() is None and "MLFLOW_DISABLE_TELEMETRY" not in os.environ
"""
    # MLflow also stays silent where it sees the variables of a test run or of CI.
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    subprocess.run(
        [sys.executable, "-c", code], env=environment | {"KOPT_LAZY_IMPORT": "1"}, check=True
    )
