"""Writing a file so that a failure or a kill leaves the old one, and never half of the new."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from .errors import KoptError


def check_writable(file: str | Path, suffixes: Sequence[str]) -> Path:
    """Fail before the training, not after it."""
    path = Path(file)
    if path.suffix.lower() not in suffixes or not path.parent.is_dir() or path.is_dir():
        raise KoptError(
            f"Can't write {path}: name a {', '.join(suffixes)} file in a folder that exists."
        )
    if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
        raise KoptError(f"Can't write {path}: the file is read-only.")
    try:
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise KoptError(f"Can't write {path}: {error.strerror}.") from error
    return path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, with the same suffix. If all goes well, it replaces the file."""
    target = path.resolve()
    partial = target.with_name(f".partial-{uuid.uuid4().hex[:8]}{path.suffix.lower()}")
    try:
        if existed := target.exists():
            partial.touch(0o600)
        yield partial
        if existed:
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
