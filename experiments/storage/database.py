"""Creating MLflow's database so that neither a race nor a kill can leave half of one."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from ..files import replacing

_LOCKS = {
    "postgresql": "SELECT pg_advisory_lock(hashtext('kopt'))",
    "mysql": "SELECT GET_LOCK('kopt', 600)",
}


def create(path: Path, initialize: Callable[[Path], None]) -> None:
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if path.exists():
            return
        with replacing(path) as partial:
            initialize(partial)


@contextlib.contextmanager
def locked(uri: str) -> Iterator[None]:
    """One process at a time, if the store is on a database server. Disconnecting frees the lock."""
    import sqlalchemy

    statement = _LOCKS.get(uri.partition(":")[0].partition("+")[0])
    if statement is None:
        yield
        return
    options = {"poolclass": sqlalchemy.NullPool, "isolation_level": "AUTOCOMMIT"}
    with sqlalchemy.create_engine(uri, **options).connect() as connection:
        connection.execute(sqlalchemy.text(statement))
        yield
