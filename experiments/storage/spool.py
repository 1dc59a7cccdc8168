"""Keeping a result that the store didn't take, or has yet to be given, for the next attempt."""

import contextlib
import json
import threading
from pathlib import Path

from ..errors import StoreError
from ..files import replacing
from ..records import Result, Run
from .runs import MlflowStorage


class Spooled:
    def __init__(self, storage: MlflowStorage, reports: Path) -> None:
        self._storage, self._folder = storage, reports / "unlogged"
        self._stored: set[str] = set()
        self._lock = threading.Lock()

    def find(self, wanted: Run) -> Result | None:
        found, file = self._storage.find(wanted), self._folder / f"{wanted.key}.json"
        if found:
            self._stored.add(wanted.key)
        elif file.exists():
            return Result(**json.loads(file.read_text("utf-8")))
        return found

    def keep(self, run: Run) -> None:
        # The disk may be full.
        with self._lock, contextlib.suppress(OSError):
            if not (run.result.error or run.key in self._stored):
                self._folder.mkdir(parents=True, exist_ok=True)
                with replacing(self._folder / f"{run.key}.json") as partial:
                    partial.write_text(json.dumps(vars(run.result)), "utf-8")

    def add(self, run: Run) -> Run:
        try:
            stored = self._storage.add(run)
        except (StoreError, KeyboardInterrupt):
            self.keep(run)
            raise
        with self._lock:
            self._stored.add(run.key)
            (self._folder / f"{run.key}.json").unlink(missing_ok=True)
        return stored

    def tidy(self) -> None:
        """Remove the folder, unless something is waiting in it."""
        with contextlib.suppress(OSError):
            self._folder.rmdir()
