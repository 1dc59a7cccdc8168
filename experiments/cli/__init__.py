"""The `kopt` command. It parses, calls the Python API and prints.

Each subcommand imports what it needs when it runs, so that `--help` is quick.
"""

import os
import sys
import warnings

import typer

from ..errors import KoptError, describe, printable
from . import quiet, showing, training

app = typer.Typer(
    help="Find out which optimizer suits a Keras model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (training.compare, training.train, training.predict):
    app.command()(command)
for view in (showing.report, showing.ui, showing.paths):
    app.command()(view)
app.command("list")(showing.list_names)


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
