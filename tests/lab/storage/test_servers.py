"""Stores on servers: a real PostgreSQL database, and a real MLflow server that is busy."""

import contextlib
import http.client
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from kopt.experiments import compare
from kopt.experiments.storage import failures, server
from support.lab import QUICK, logged, tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def postgresql():
    """The URI of an empty database."""
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib").glob("postgresql/*/bin/initdb"), default=None
    )
    if not initdb:
        pytest.skip("PostgreSQL isn't installed")
    port, user = server.free_port(), "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as home:
        if user:
            shutil.chown(home, user)

        def run(program, *arguments):
            command = [Path(initdb).with_name(program), "-D", f"{home}/data", *arguments]
            subprocess.run(command, user=user, cwd=home, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "--auth=trust", "--username=me", "--encoding=UTF8")
        run("pg_ctl", "start", "-o", f"-h 127.0.0.1 -p {port} -k {home} -F")
        try:
            yield f"postgresql+psycopg://me:secret@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "--mode=immediate")


def test_two_studies_can_begin_at_once_on_an_empty_postgresql_database(postgresql, folder):
    code = """
import sys, mlflow.store.tracking.sqlalchemy_store
from kopt.experiments.storage.client import Client
print("ready", flush=True)
input()
print(Client(sys.argv[1]).experiment("tiny"))
"""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command, lazy = [sys.executable, "-c", code, postgresql], os.environ | {"KOPT_LAZY_IMPORT": "1"}
    racers = [subprocess.Popen(command, env=lazy, **options) for _ in range(2)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    assert [racer.communicate()[0] for racer in racers] == ["1\n", "1\n"]
    for _ in range(2):
        compare(tiny(), "sgd(learning_rate=0.1)", tracking_uri=postgresql, **QUICK)
        assert len(logged(uri=postgresql)) == 2


def test_advice_about_passwords_is_for_those_that_need_it():
    plain, odd = (failures.message(ValueError(), f"db://me:{x}@host/runs") for x in ("ab", "a/b"))
    assert "Percent-encode" in odd and "Percent-encode" not in plain


@contextlib.contextmanager
def rate_limited(port, seconds):
    """A proxy that answers 429 for so long, from the first run's metrics on."""
    busy_from = []

    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if "log-batch" in self.path and not busy_from:
                busy_from.append(time.monotonic())
            status, answer = 429, b"{}"
            if not busy_from or time.monotonic() > busy_from[0] + seconds:
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as real:
                    real.request(self.command, self.path, body, dict(self.headers))
                    response = real.getresponse()
                    status, answer = response.status, response.read()
            self.send_response(status)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        do_GET = do_POST = do_PUT = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}"
        proxy.shutdown()
    assert busy_from


def test_a_study_waits_for_a_busy_server(folder):
    port = server.free_port()
    with server.reach(f"sqlite:///{folder}/mlflow.db", port), rate_limited(port, 25) as address:
        assert compare(tiny(), "sgd(learning_rate=0.1)", tracking_uri=address, **QUICK).finished
    assert [run.info.status for run in logged()] == ["FINISHED"] * 2
