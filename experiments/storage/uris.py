"""Tracking URIs: which database one means, and what of it may be shown."""

import re
from pathlib import Path

from ..errors import KoptError

_DATABASES = (".db", ".sqlite", ".sqlite3")
_SCHEME = r"(?P<scheme>[A-Za-z][\w+.-]*)://"
_HOST = r"(?P<host>(?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d{1,5})?)"


def may_hold_secret(uri: str) -> bool:
    return not uri.startswith("sqlite:") and bool(re.search(r"[@?#;=]|://[^/]*:(?!\d+(/|$))", uri))


def shown(uri: str) -> str:
    """A file's path, or else the scheme, host and port, and only as far as they are certain."""
    if file := file_of(uri):
        return str(file)
    if not may_hold_secret(uri) and not uri.startswith(("http:", "https:")):
        return uri
    # A password may hold any character. In an option, such as `?password=`, that includes `@`.
    found = re.fullmatch(rf"{_SCHEME}(?P<user>.*@)?{_HOST}(?:[/?#;][^@]*)?", uri)
    if found and not re.search(r"[/?#;].*=", found["user"] or ""):
        return f"{found['scheme']}://{found['host']}"
    scheme = re.match(_SCHEME, uri)
    return f"the {scheme['scheme']} URI" if scheme else "the tracking URI"


def address(uri: str) -> str:
    """A server's, with its path but without credentials or options."""
    base = shown(uri)
    host = base.partition("://")[2]
    path = uri.rpartition("@")[2].partition(host)[2] if host else ""
    return base + re.split(r"[?#;]", path)[0].rstrip("/")


def of_file(path: Path, options: str = "") -> str:
    """SQLAlchemy 2.1 unquotes a path and 2.0 doesn't, so it has to spell the path itself."""
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(path)).render_as_string() + options


def file_of(uri: str) -> Path | None:
    from sqlalchemy import make_url

    if not uri.startswith("sqlite:///") or ":memory:" in uri:
        return None
    return Path(make_url(uri).database or "")


def normalized(uri: str) -> str:
    """Make a database's path absolute, since MLflow keeps one connection for each URI."""
    if "://" not in uri and uri.lower().endswith(_DATABASES) and not re.search(r":.*@", uri):
        return of_file(Path(uri).absolute())
    if file := file_of(uri):
        return of_file(file.absolute(), "".join(uri.partition("?")[1:]))
    if not re.match(_SCHEME, uri) and (may_hold_secret(uri) or re.match(r"[\w.-]+:\d+(/|$)", uri)):
        raise KoptError("The tracking URI needs a scheme, such as http:// or sqlite:///.")
    return uri
