"""The one module that talks to MLflow."""

import contextlib
import functools
import io
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlparse
from urllib.request import url2pathname

from ..errors import KoptError, describe
from . import database
from .interface import StoreError

Point = tuple[str, float, int]
"""A metric's name, value and step."""

PREFIX = "kopt/"


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(store: "Client", *args: Any, **kwargs: Any) -> Any:
        try:
            return method(store, *args, **kwargs)
        except KoptError:
            raise
        except Exception as error:
            message = f"MLflow failed at {store.uri}. {describe(error.__cause__ or error)}"
            if "migrate-filestore" in str(error):
                message = (
                    f"{store.uri} is an old MLflow file store. Convert it with "
                    "`mlflow migrate-filestore`, or choose a database with --tracking-uri."
                )
        # Raised out here, so that no chained exception shows a password.
        raise StoreError(database.without_password(message, store.uri))

    return guarded


class Client:
    """MLflow's default store, or the one at a URI."""

    def __init__(self, uri: str | None = None, create: bool = True) -> None:
        import mlflow

        self.uri = str(uri or mlflow.get_tracking_uri())
        self.file = database.file_of(self.uri)
        if self.file and not create and not self.file.exists():
            raise KoptError(f"There is no {self.file} yet. Run `kopt compare` first.")
        if self.file:
            # MLflow keeps one connection for each URI, and a relative one can mean many files.
            self.file = self.file.absolute()
            self.uri = f"sqlite:///{quote(str(self.file), safe='/:')}" + "".join(
                self.uri.partition("?")[1:]
            )
        self._connect()

    @_guarded
    def _connect(self) -> None:
        from mlflow import MlflowClient

        if self.file:
            database.create(self.file, _initialize)
        self._mlflow = MlflowClient(self.uri)

    @_guarded
    def experiment(self, problem: str) -> str:
        """The id of `kopt/<problem>`, which is made if need be."""
        name = PREFIX + problem[:200]
        found = self._mlflow.get_experiment_by_name(name)
        if found and found.lifecycle_stage == "deleted":
            # A deleted experiment blocks its name, and only an active one can be renamed.
            self._mlflow.restore_experiment(found.experiment_id)
            self._mlflow.rename_experiment(
                found.experiment_id, f"{name} (deleted {found.experiment_id})"
            )
            self._mlflow.delete_experiment(found.experiment_id)
        elif found:
            return found.experiment_id
        try:
            return self._mlflow.create_experiment(name)
        except Exception:
            # Another study may have made it just now.
            if found := self._mlflow.get_experiment_by_name(name):
                return found.experiment_id
            raise

    @_guarded
    def experiments(self) -> dict[str, tuple[str, dict[str, str]]]:
        """The id and tags of each problem's experiment."""
        found = _pages(self._mlflow.search_experiments, filter_string=f"name LIKE '{PREFIX}%'")
        return {e.name.removeprefix(PREFIX): (e.experiment_id, e.tags) for e in found}

    @_guarded
    def experiment_tags(self, experiment: str) -> dict[str, str]:
        return self._mlflow.get_experiment(experiment).tags

    @_guarded
    def tag_experiment(self, experiment: str, name: str, value: str) -> None:
        self._mlflow.set_experiment_tag(experiment, name, value)

    @_guarded
    def runs(self, experiment: str, condition: str) -> list[Any]:
        """Oldest first. The condition must hold no text of the user's."""
        search = functools.partial(self._mlflow.search_runs, [experiment], condition)
        return list(_pages(search, order_by=["attributes.start_time ASC"]))

    @_guarded
    def history(self, run: str, metric: str) -> list[float]:
        points = {m.step: m.value for m in self._mlflow.get_metric_history(run, metric)}
        return [points[step] for step in sorted(points)]

    @_guarded
    def start(
        self, experiment: str, name: str, tags: Mapping[str, str], seconds_ago: float = 0
    ) -> str:
        began = int(1000 * (time.time() - seconds_ago))
        return self._mlflow.create_run(experiment, began, dict(tags), name[:200]).info.run_id

    @_guarded
    def log(
        self,
        run: str,
        points: Iterable[Point] = (),
        params: Mapping[str, Any] = {},
        tags: Mapping[str, str] = {},
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        now = int(1000 * time.time())
        self._mlflow.log_batch(
            run,
            [Metric(name, value, now, step) for name, value, step in points],
            [Param(name, str(value)[:6000]) for name, value in params.items()],
            [RunTag(name, value[:5000]) for name, value in tags.items()],
            synchronous=True,
        )

    @_guarded
    def end(self, run: str, status: str = "FINISHED") -> None:
        # MLflow prints a link to the run, with the URI's password in it.
        with contextlib.redirect_stdout(io.StringIO()):
            self._mlflow.set_terminated(run, status)

    @_guarded
    def params(self, run: str) -> dict[str, str]:
        return self._mlflow.get_run(run).data.params

    @_guarded
    def attach(self, run: str, file: Path) -> bool:
        """False if the run's artifacts belong in a local folder that has since been moved."""
        location = urlparse(self._mlflow.get_run(run).info.artifact_uri)
        if location.scheme in ("", "file"):
            # <project>/mlruns/<experiment>/<run>/artifacts
            parents = Path(url2pathname(location.path)).parents
            if len(parents) > 3 and not parents[3].exists():
                return False
        self._mlflow.log_artifact(run, str(file))
        return True


def active_run() -> str | None:
    import mlflow

    run = mlflow.active_run()
    return run.info.run_id if run else None


def _initialize(path: Path) -> None:
    from mlflow import MlflowClient

    with _quiet_logs():
        store = MlflowClient(f"sqlite:///{quote(str(path), safe='/:')}")._tracking_client.store
        store.engine.dispose()


@contextlib.contextmanager
def _quiet_logs() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(before)


def _pages(search: Callable[..., Any], **options: Any) -> Iterator[Any]:
    page = search(**options)
    yield from page
    while page.token:
        page = search(page_token=page.token, **options)
        yield from page
