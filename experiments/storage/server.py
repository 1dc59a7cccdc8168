"""A lean MLflow server on loopback."""

import contextlib
import http.client
import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator

import psutil

from ..errors import KoptError
from . import uris

HOST = "127.0.0.1"
_STARTUP_SECONDS = 120


def free_port(wanted: int = 0) -> int | None:
    with contextlib.suppress(OSError), socket.create_server((HOST, wanted)) as probe:
        return probe.getsockname()[1]
    return None


def _answers(port: int) -> bool:
    with (
        contextlib.suppress(OSError),
        contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=2)) as connection,
    ):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextlib.contextmanager
def reach(uri: str, port: int | None = None) -> Iterator[tuple[str, psutil.Popen | None]]:
    """The address of a server for this store, once it answers, and its process if it is new."""
    if uri.startswith(("http://", "https://")):
        yield uris.address(uri), None
        return
    chosen = free_port(port) if port else free_port(5000) or free_port()
    if chosen is None:
        raise KoptError(f"Port {port} is in use. Choose another with --port.")
    command = [sys.executable, "-m", "mlflow", "server", "--workers", "1"]
    command += ["--host", HOST, "--port", str(chosen)]
    # In the environment, since every user of the machine can read a command line.
    environment = os.environ | {
        "MLFLOW_BACKEND_STORE_URI": uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, env=environment, stdout=log, stderr=log)
        family: list[psutil.Process] = []
        try:
            deadline = time.monotonic() + _STARTUP_SECONDS
            while not _answers(chosen):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    reason = "" if uris.may_hold_secret(uri) else log.read()[-500:]
                    raise KoptError(f"MLflow's server didn't start. {reason}")
                time.sleep(0.2)
            # Now, since they can't be found once their parent has died.
            family = process.children(recursive=True)
            yield f"http://{HOST}:{chosen}", process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                family += process.children(recursive=True)
            for member in (*family, process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()
