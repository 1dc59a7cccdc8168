"""A comparison's way into MLflow's pages, and back out of the store."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from pathlib import Path

from ..errors import StoreError
from ..records import Study
from ..report import palette, tables
from ..report.comparison import Comparison
from ..storage import archive, summaries, view
from ..storage.client import Client
from ..storage.runs import MlflowStorage


def stored(store: Client, experiment: str, study: Study) -> Comparison:
    """Rebuild a comparison from the store."""
    curves = functools.partial(archive.with_curves, store)
    comparison = Comparison(study, archive.runs_of(store, experiment, study), curves)
    comparison.baseline_scores = archive.baselines(store, experiment, study)
    return comparison


def summarize(store: Client, experiment: str, comparison: Comparison) -> str | None:
    """Log the summaries, the description and the view. Returns the id of the winner's summary."""
    colours = [palette.colour(rank) for rank in range(len(comparison.standings))]
    first = summaries.write(store, experiment, comparison, colours)
    text = f"**{tables.escaped(comparison.study.problem)}:** {tables.escaped(comparison.verdict)}"
    if comparison.best:
        text += "\n\nThe report is an artifact of the summary whose name starts with 1."
    summaries.describe(store, experiment, text)
    store.tag_experiment(experiment, view.TAG, view.state(comparison.study, comparison.curve_names))
    return first


def prepare_view(store: Client, experiment: str, study: Study) -> None:
    """A study that was killed, or that an earlier kopt ran, has no summaries of its own yet."""
    view_is_its = study.comparison in store.experiment_tags(experiment).get(view.TAG, "")
    if not (study.finished and view_is_its and summaries.find(store, experiment, study)):
        summarize(store, experiment, stored(store, experiment, study))


@contextlib.contextmanager
def _or_warn(consequence: str) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        warnings.warn(f"{consequence} {error}", stacklevel=2)


def publish(comparison: Comparison, report: Path, storage: MlflowStorage) -> None:
    """Every run is stored by now, so no failure here may cost the user the result."""
    store, experiment = storage.store, storage.experiment
    with _or_warn("The store doesn't know that the study has ended."):
        storage.label(comparison)
        if scores := comparison.baseline_scores:
            archive.store_baselines(store, experiment, comparison.study, scores)
        archive.publish(store, experiment, comparison.study)
    with _or_warn(f"The report is only in {report}."):
        if (first := summarize(store, experiment, comparison)) and not store.attach(first, report):
            raise StoreError("The store has been moved from its artifacts.")
    with _or_warn("The active MLflow run didn't get all of the result."):
        tags = {"kopt.verdict": comparison.verdict, "kopt.use": comparison.paste_line or ""}
        tags["kopt.study"] = comparison.study.key
        summaries.tell_active_run(store, experiment, tags, report)
