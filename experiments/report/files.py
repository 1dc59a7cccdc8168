"""Writing the report's files."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..errors import KoptError
from ..files import replacing
from ..records import digest
from . import page, tables
from .comparison import Comparison

FOLDER = "kopt-reports"
PICTURES = (".png", ".svg", ".pdf")


def prepare_folder(folder: Path) -> Path:
    """Fail before the training, not after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise KoptError(f"Can't write reports to {folder}: {error.strerror}.") from error
    return folder


def write(comparisons: Sequence[Comparison], folder: Path) -> Path:
    """Write the page, with the table as CSV and Markdown beside it, and return the page's path."""
    name = comparisons[0].study.problem if len(comparisons) == 1 else "suite"
    name = re.sub(r"[^\w-]+", "_", name)[:60]
    stem = f"{name}-{digest([c.study.comparison for c in comparisons])[:8]}"
    for suffix, render in ((".csv", tables.csv), (".md", tables.markdown), (".html", page.render)):
        with replacing(folder / (stem + suffix)) as partial:
            partial.write_text(render(comparisons), "utf-8")
    return (folder / f"{stem}.html").absolute()


def save_picture(comparisons: Sequence[Comparison], path: Path) -> bool:
    """One comparison's curves, or the profile of several. False if there is nothing to draw."""
    # Matplotlib takes a second to import.
    from . import figures

    first, *others = comparisons
    if not first.standings:
        return False
    if figure := figures.profile(comparisons) if others else figures.curves(first):
        figures.save(figure, path)
    return bool(figure)
