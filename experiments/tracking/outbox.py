"""Logging to one run from inside a `fit`, which a store that is down must not hold up."""

import math
import time
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import StoreError
from ..storage import failures
from ..storage.client import Client, Point

_RETRY_SECONDS = 60


class Outbox:
    """What the store doesn't take waits for the next attempt."""

    def __init__(self, store: Client, run: str) -> None:
        self._store, self._run = store, run
        store.attempts = (failures.IMPATIENT,)
        self._points: list[Point] = []
        self._params: dict[str, Any] = {}
        self._tags: dict[str, str] = {}
        self._failed_at = -math.inf

    def add(
        self, points: Iterable[Point], params: Mapping[str, Any], tags: Mapping[str, str]
    ) -> None:
        self._points += points
        self._params |= params
        self._tags |= tags
        if time.monotonic() - self._failed_at > _RETRY_SECONDS:
            self._send(None, "Training goes on, and will be logged once the store is back.")

    def close(self, status: str | None) -> None:
        """The last attempt. A status ends the run."""
        self._send(status, "Not all of this training was logged.")

    def _send(self, status: str | None, consequence: str) -> None:
        try:
            if self._points:
                self._store.log(self._run, self._points, self._params, self._tags)
                self._points, self._params, self._tags = [], {}, {}
            if status:
                self._store.end(self._run, status)
        except StoreError as error:
            self._failed_at = time.monotonic()
            warnings.warn(f"{consequence} {error}", stacklevel=2)
