"""Calling MLflow quietly, and saying why a call failed without giving a secret away."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import describe
from . import uris

PRIVATE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
# Left to itself, MLflow tries for four minutes, which suits a busy server but not a dead one.
DEFAULTS = PRIVATE | {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3"}
IMPATIENT = DEFAULTS | {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
# For a URI with a secret, these words are all that is passed on of a library's message.
_CAUSES = {
    r"database is locked": "Another program has locked the database. Run again once it is done.",
    r"Connection refused": "Nothing answers there.",
    r"NameResolutionError|could not translate host": "There is no such host.",
    r"timed out": "It didn't answer in time.",
    r"error code 40[13]|UNAUTHENTICATED|authentication failed": "It refused the credentials.",
}


@contextlib.contextmanager
def environment(defaults: Mapping[str, str]) -> Iterator[None]:
    """MLflow takes its settings from there alone. One that the user has set is left as it is."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextlib.contextmanager
def no_logs(up_to: int) -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(max(up_to, before))
    try:
        yield
    finally:
        logging.disable(before)


def may_be_busy(error: Any) -> bool:
    """Whether a server answered, with a status such as 429. MLflow takes a proxy's for a 500."""
    if not hasattr(error, "get_http_status_code"):
        return False
    has_answered = hasattr(error, "json") or "failed with error code" in str(error)
    return has_answered and error.get_http_status_code() >= 429


def message(error: Exception, uri: str) -> str:
    where, cause = uris.shown(uri), error.__cause__ or error
    if "migrate-filestore" in str(error):
        return (
            f"{where} is an old MLflow file store. Convert it with "
            "`mlflow migrate-filestore`, or choose a database with --tracking-uri."
        )
    if isinstance(cause, ModuleNotFoundError):
        return f"MLflow failed at {where}. It needs the module {cause.name}, which isn't installed."
    known = (words for sign, words in _CAUSES.items() if re.search(sign, f"{error} {cause}"))
    if uris.may_hold_secret(uri):
        other = f"It raised {type(cause).__name__}, whose text may hold a password and isn't shown."
        if re.search(r"://.*[/#?@\[].*@", uri):
            other += " Percent-encode any / # ? @ or [ in a password."
    else:
        other = describe(cause).partition("\n[SQL:")[0]
    return f"MLflow failed at {where}. {next(known, other)}"
