"""Tables, figures and the HTML page. They read results, and never train."""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import KoptError
from ..trials import digest

if TYPE_CHECKING:
    from ..leaderboard import Comparison

FOLDER = "kopt-reports"


def prepare_folder(folder: Path) -> Path:
    """Fail before the training, not after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise KoptError(f"Can't write reports to {folder}: {error.strerror}.") from error
    return folder


def write(comparisons: Sequence["Comparison"], folder: Path) -> Path:
    """Write the page, with the table as CSV and Markdown beside it, and return the page's path."""
    from . import page, tables

    name = (
        re.sub(r"[^\w-]+", "_", comparisons[0].study.problem)[:60]
        if len(comparisons) == 1
        else "suite"
    )
    stem = f"{name}-{digest([c.study.comparison for c in comparisons])[:8]}"
    for suffix, render in ((".csv", tables.csv), (".md", tables.markdown), (".html", page.render)):
        partial = folder / f".{stem}.{os.getpid()}"
        try:
            partial.write_text(render(comparisons), "utf-8")
            partial.replace(folder / (stem + suffix))
        finally:
            partial.unlink(missing_ok=True)
    return (folder / f"{stem}.html").absolute()
