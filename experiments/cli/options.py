"""The options that several commands share."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import Field
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..tables.options import Function

OPTIMIZER_FORMS = "adam, 'adam(beta_2=0.99)', keras.Adam or file.py:MyOptimizer"
ProblemName = Annotated[
    str, Argument(help="A built-in problem, a CSV, TSV, Parquet or .xlsx file, or file.py:name.")
]
Optimizers = Annotated[
    list[str] | None,
    Option(
        "--optimizer", "-o", help=f"{OPTIMIZER_FORMS}; or classic, modern, all. Repeat for more."
    ),
]
Epochs = Annotated[int | None, Option(help="The problem's own by default; mostly 20.")]
Steps = Annotated[int | None, Option(help="The batches in a fit, in place of epochs.")]
TrackingUri = Annotated[str | None, Option(help="MLflow's store; ./mlflow.db by default.")]
Experiment = Annotated[
    str | None,
    Option(help="MLflow's experiment; by default its own choice, or else kopt/<problem>."),
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object, and all else to stderr.")]
Output = Annotated[Path, Option(help="The folder for the report and its tables.")]
Picture = Annotated[
    Path | None, Option(help="Also save the curves, or a suite's profile, as PNG, SVG or PDF.")
]
DataDir = Annotated[Path | None, Option(help="A folder with Fashion-MNIST's IDX files.")]


def with_table_options(fields: Sequence[Field[Any]]) -> Callable[[Function], Function]:
    """Give a command these options, in place of its `**table`."""

    def parameter(field: Field[Any]) -> inspect.Parameter:
        kind, text = field.type, field.metadata["help"]
        if field.default == ():
            kind, text = list[str] | None, f"{text} Repeat for more."
        annotation = Annotated[kind, Option(help=text)]  # type: ignore[valid-type]
        keyword = inspect.Parameter.KEYWORD_ONLY
        return inspect.Parameter(field.name, keyword, default=None, annotation=annotation)

    def decorate(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        command.__signature__ = inspect.Signature([*own, *map(parameter, fields)])
        return command

    return decorate
