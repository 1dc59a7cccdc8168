"""Telling the MLflow run that is active around a study how the study came out."""

from pathlib import Path

from . import uris, view
from .client import Client, active_run


def annotate(store: Client, experiment: str, tags: dict[str, str], report: Path) -> None:
    """The run may be in another store than the study."""
    if (run := active_run()) is None:
        return
    own, is_served = Client(), store.uri.startswith(("http://", "https://"))
    link = view.link(uris.address(store.uri) if is_served else "", experiment)
    tags = tags | {"kopt.link": link, "kopt.store": uris.shown(store.uri)}
    # The description is the one place where MLflow's page makes a link of a link.
    notes = own.data(run).tags.get("mlflow.note.content", "")
    if link not in notes and (is_served or own.uri == store.uri) and len(notes) < 4500:
        tags["mlflow.note.content"] = f"{notes}\n\n[kopt's study]({link})".strip()
    own.log(run, tags=tags)
    own.attach(run, report)
