"""Keeping a result that the store didn't take, for the next attempt."""

import contextlib
import dataclasses
import json
from pathlib import Path

from ..files import replacing
from ..records import Result, Run
from .interface import Storage, StoreError


class Spooled:
    def __init__(self, storage: Storage, reports: Path) -> None:
        self._storage, self._folder = storage, reports / "unlogged"
        self._stored: set[str] = set()

    def find(self, key: str) -> Result | None:
        found, file = self._storage.find(key), self._folder / f"{key}.json"
        if found:
            self._stored.add(key)
        elif file.exists():
            return Result(**json.loads(file.read_text("utf-8")))
        return found

    def add(self, run: Run) -> Run:
        file = self._folder / f"{run.key}.json"
        try:
            stored = self._storage.add(run)
        except (StoreError, KeyboardInterrupt):
            # The disk may be full.
            with contextlib.suppress(OSError):
                if not (run.result.error or run.key in self._stored):
                    self._folder.mkdir(parents=True, exist_ok=True)
                    with replacing(file) as partial:
                        partial.write_text(json.dumps(dataclasses.asdict(run.result)), "utf-8")
            raise
        file.unlink(missing_ok=True)
        return stored
