"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

OPTIMIZER_FORMS = "adam, 'adam(beta_2=0.99)', keras.Adam or file.py:MyOptimizer"
ProblemName = Annotated[
    str, Argument(help="A built-in problem, a CSV, TSV or Parquet file, or file.py:name.")
]
Optimizers = Annotated[
    list[str] | None,
    Option(
        "--optimizer", "-o", help=f"{OPTIMIZER_FORMS}; or classic, modern, all. Repeat for more."
    ),
]
Epochs = Annotated[int | None, Option(help="The problem's own by default; mostly 20.")]
TrackingUri = Annotated[str | None, Option(help="MLflow's store; ./mlflow.db by default.")]
Experiment = Annotated[
    str | None,
    Option(help="MLflow's experiment; MLFLOW_EXPERIMENT_NAME or kopt/<problem> by default."),
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object, and all else to stderr.")]
Output = Annotated[Path, Option(help="The folder for the report and its tables.")]
Picture = Annotated[
    Path | None, Option(help="Also save the curves, or a suite's profile, as PNG, SVG or PDF.")
]
DataDir = Annotated[Path | None, Option(help="A folder with Fashion-MNIST's IDX files.")]
Target = Annotated[str | None, Option(help="A table's column to predict.")]
Task = Annotated[str | None, Option(help="classification or regression; inferred by default.")]
Decimal = Annotated[str | None, Option(help="A table's decimal mark, . or , if that is ambiguous.")]
Dates = Annotated[
    str | None, Option(help="day-first or month-first, if a table's dates are ambiguous.")
]
