"""Creating MLflow's SQLite database so that neither a race nor a kill can leave half of one."""

import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote

from filelock import FileLock

from ..files import replacing


def file_of(uri: str) -> Path | None:
    if not uri.startswith("sqlite:///") or ":memory:" in uri:
        return None
    return Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0]))


def create(path: Path, initialize: Callable[[Path], None]) -> None:
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if path.exists():
            return
        with replacing(path) as partial:
            initialize(partial)


def without_password(text: str, uri: str) -> str:
    """The text, with the URI's password hidden wherever it stands."""
    found = re.findall(r"://[^:/@]*:(.+)@", uri)
    found += re.findall(r"(?i)(?:password|pwd|token)=([^&;]+)", uri)
    for secret in found:
        text = text.replace(secret, "***").replace(unquote(secret), "***")
    return text
