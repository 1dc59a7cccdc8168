"""Writing a file so that a failure or a kill leaves the old one, and never half of the new."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, with the same suffix. It takes the file's place if all goes well."""
    partial = path.with_stem(f".partial-{uuid.uuid4().hex[:8]}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
