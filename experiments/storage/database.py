"""Creating MLflow's SQLite database so that neither a race nor a kill can leave half of one."""

from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from ..files import replacing


def create(path: Path, initialize: Callable[[Path], None]) -> None:
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if path.exists():
            return
        with replacing(path) as partial:
            initialize(partial)
