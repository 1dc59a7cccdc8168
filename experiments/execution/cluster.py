"""A worker on a Dask cluster."""

import contextlib
import time
from typing import Any

from ..errors import KoptError, describe
from ..records import Result
from ..training.backend import devices
from .remote import RemoteWorker, work

_PATIENCE_SECONDS = 60


class DaskWorker(RemoteWorker):
    """`shared` holds the future of the package, which all workers use and any may renew."""

    def __init__(self, *study: Any, client: Any, address: str, shared: list[Any]) -> None:
        super().__init__(*study)
        self._client, self._address, self._shared = client, address, shared

    def _run(self, task: bytes) -> Result | None:
        try:
            return self._wait_for(task)
        except KoptError:
            raise
        except Exception as error:
            raise KoptError(
                f"The Dask cluster failed. Run again with --resume. {describe(error)}"
            ) from error

    def _wait_for(self, task: bytes) -> Result | None:
        from distributed import KilledWorker
        from distributed.client import FutureCancelledError

        if self._shared[0].status != "finished":
            self._shared[0] = self._client.scatter(
                [self._package], broadcast=True, hash=False, timeout=_PATIENCE_SECONDS
            )[0]
        placement = {"workers": [self._address], "allow_other_workers": True, "pure": False}
        future = self._client.submit(work, self._study, self._shared[0], task, **placement)
        last_seen = time.monotonic()
        while time.monotonic() - last_seen < _PATIENCE_SECONDS:
            workers = self._client.nthreads()
            # Its trial moves to another worker, which takes the contenders that remain.
            self.retired = self._address not in workers
            last_seen = time.monotonic() if workers else last_seen
            try:
                return future.result(timeout=2)
            except TimeoutError:
                continue
            except (KilledWorker, FutureCancelledError):
                return None
        raise KoptError("The Dask cluster has no workers left. Run again with --resume.")


def connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise KoptError('--scheduler needs Dask: pip install "dask[distributed]"') from None
    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise KoptError(f"No Dask scheduler answers at {address}. {describe(error)}") from error
    try:
        client.wait_for_workers(1, timeout=_PATIENCE_SECONDS)
    except TimeoutError:
        client.close()
        raise KoptError(f"The Dask scheduler at {address} has no workers.") from None
    return client


def machines(address: str) -> list[str]:
    """The kinds of machine that its workers are."""
    with contextlib.closing(connect(address)) as client:
        asked = [client.submit(devices.machine, workers=[x], pure=False) for x in client.nthreads()]
        try:
            return sorted({x.result(timeout=2 * _PATIENCE_SECONDS) for x in asked})
        except Exception as error:
            raise KoptError(f"A Dask worker can't run kopt. {describe(error)}") from error
