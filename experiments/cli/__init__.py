"""The `kopt` command. It parses, calls the Python API and prints."""

import os
import sys
import warnings

from ..errors import KoptError, describe, printable
from . import quiet
from .commands import app


def main() -> None:
    quiet.configure()
    warnings.formatwarning = lambda message, *_, **__: printable(f"Warning: {message}\n")
    try:
        app(prog_name="kopt")
    except Exception as error:
        if os.environ.get("KOPT_TRACEBACK"):
            raise
        hint = "" if isinstance(error, KoptError) else "\nKOPT_TRACEBACK=1 shows where."
        print(printable(f"Error: {describe(error)}{hint}"), file=sys.stderr)
        sys.exit(2 if type(error) is KoptError else 1)
