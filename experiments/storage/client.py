"""The one way to MLflow."""

import contextlib
import functools
import io
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from ..errors import KoptError, StoreError
from ..records import digest
from . import bulk, database, failures, uris

Point = tuple[str, float, int]
"""A metric's name, value and step."""

PREFIX = "kopt/"
_LONGEST_PARAM, _LONGEST_TAG = 6000, 5000


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(store: "Client", *args: Any, **kwargs: Any) -> Any:
        # MLflow logs the errors that it goes on to raise, and the libraries below it their URIs.
        silenced = logging.CRITICAL if uris.may_hold_secret(store.uri) else logging.NOTSET
        for settings in store.attempts:
            try:
                with failures.environment(settings), failures.no_logs(silenced):
                    return method(store, *args, **kwargs)
            except KoptError:
                raise
            except Exception as error:
                message = failures.message(error, store.uri)
                if not failures.may_be_busy(error):
                    break
        # Raised out here, so that no chained exception shows a password.
        raise StoreError(message)

    return guarded


class Client:
    """MLflow's default store, or the one at a URI.

    Attributes:
        attempts: MLflow's environment variables for each attempt at a call, unless the user has set
            them. Only a server that may be busy gets more than the first.
    """

    attempts: tuple[Mapping[str, str], ...] = (failures.DEFAULTS, failures.PRIVATE)

    def __init__(self, uri: str | Path | None = None, create: bool = True) -> None:
        self.uri = uris.normalized(str(uri or _default_uri()))
        self.file = uris.file_of(self.uri)
        if self.file and not create and not self.file.exists():
            raise KoptError(f"There is no {self.file} yet. Run `kopt compare` first.")
        self._connect()

    @_guarded
    def _connect(self) -> None:
        if self.file:
            database.create(self.file, _initialize)
        # MLflow makes the tables of an empty database as it connects.
        with database.locked(self.uri):
            self._mlflow = _mlflow().MlflowClient(self.uri)

    @_guarded
    def chosen_experiment(self, name: str | None = None) -> str | None:
        """The name that the user has given, here or in one of MLflow's variables."""
        name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        number = os.environ.get("MLFLOW_EXPERIMENT_ID")
        # `mlflow.set_experiment` sets that too, and a number means nothing in another store.
        is_foreign = _mlflow().is_tracking_uri_set() and uris.normalized(_default_uri()) != self.uri
        if name or not number or is_foreign:
            return name or None
        try:
            return self._mlflow.get_experiment(number).name
        except _mlflow().MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
        raise KoptError(
            f"MLFLOW_EXPERIMENT_ID is {number}, but {uris.shown(self.uri)} has no such experiment. "
            "Unset it, or name an experiment with --experiment."
        )

    @_guarded
    def experiment(self, problem: str, chosen: str | None = None) -> str:
        """The id of the `chosen` experiment, or else of `kopt/<problem>`. It is made if need be."""
        name = chosen or PREFIX + problem[:200]
        found = self._mlflow.get_experiment_by_name(name)
        if found and chosen and found.lifecycle_stage == "deleted":
            raise KoptError(f"The experiment {name} is deleted. Restore it, or name another.")
        if found and found.lifecycle_stage == "deleted":
            # A deleted experiment blocks its name, and only an active one can be renamed.
            self._mlflow.restore_experiment(found.experiment_id)
            self._mlflow.rename_experiment(
                found.experiment_id, f"{name} (deleted {found.experiment_id})"
            )
            self._mlflow.delete_experiment(found.experiment_id)
        elif found:
            return found.experiment_id
        # MLflow would take a `%20` in the working folder's name for a space.
        is_misread = self.file and "%" in str(Path.cwd())
        artifacts = (Path.cwd() / "mlruns" / digest(name)).as_uri() if is_misread else None
        try:
            return self._mlflow.create_experiment(name, artifacts)
        except Exception:
            # Another study may have made it just now.
            if found := self._mlflow.get_experiment_by_name(name):
                return found.experiment_id
            raise

    @_guarded
    def experiments(self, tagged: str, name: str | None = None) -> dict[str, dict[str, str]]:
        """By id, the tags of those that have this tag, or of the one that has this name."""
        if name:
            one = self._mlflow.get_experiment_by_name(name)
            found = [one] if one and one.lifecycle_stage == "active" else []
        else:
            condition = f"tags.`{tagged}` LIKE '%'"
            found = [*_pages(self._mlflow.search_experiments, filter_string=condition)]
        return {x.experiment_id: x.tags for x in found}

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
    def latest_run(self, experiment: str, condition: str) -> Any | None:
        order = ["attributes.end_time DESC"]
        found = self._mlflow.search_runs([experiment], condition, max_results=1, order_by=order)
        return found[0] if found else None

    @_guarded
    def history(self, run: str, metric: str) -> dict[int, float]:
        """The values by step, in order."""
        points = {m.step: m.value for m in self._mlflow.get_metric_history(run, metric)}
        return dict(sorted(points.items()))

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
            [Param(*x) for x in _texts(params, _LONGEST_PARAM).items()],
            [RunTag(*x) for x in _texts(tags, _LONGEST_TAG).items()],
            synchronous=True,
        )

    @_guarded
    def write(
        self,
        experiment: str,
        name: str,
        contents: tuple[list[Point], Mapping[str, Any], Mapping[str, str]],
        seconds: float = 0,
        status: str = "FINISHED",
    ) -> str:
        """A whole run, from its points, params and tags. It gets its status once all is written."""
        points, params, tags = contents
        marks = {name: x for name, x in tags.items() if name == "kopt.trial"}
        run = self.start(experiment, name, marks, seconds)
        tags = {name: x for name, x in tags.items() if name not in marks}
        if engine := self._engine():
            bulk.fill(
                engine,
                run,
                points,
                _texts(params, _LONGEST_PARAM),
                _texts(tags, _LONGEST_TAG),
                status,
            )
        else:
            self.log(run, points, params, tags)
            self.end(run, status)
        return run

    @_guarded
    def retag(self, runs: list[str], name: str, value: str) -> None:
        """Change a tag that all these runs have."""
        if engine := self._engine():
            bulk.retag(engine, runs, name, value)
        else:
            for run in runs:
                self.log(run, tags={name: value})

    def _engine(self) -> Any:
        """SQLAlchemy's, if the store is a database that this process reaches by itself."""
        return getattr(self._mlflow._tracking_client.store, "engine", None)

    @_guarded
    def end(self, run: str, status: str = "FINISHED") -> None:
        # MLflow prints a link to the run, with the URI's password in it.
        with contextlib.redirect_stdout(io.StringIO()):
            self._mlflow.set_terminated(run, status)

    @_guarded
    def data(self, run: str) -> Any:
        """A run's `params`, its `tags`, and the last values of its `metrics`."""
        return self._mlflow.get_run(run).data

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


def _texts(values: Mapping[str, Any], longest: int) -> dict[str, str]:
    return {name: str(x)[:longest] for name, x in values.items()}


def _mlflow() -> Any:
    # MLflow would start its telemetry as it is imported.
    with failures.environment(failures.DEFAULTS):
        import mlflow
    return mlflow


def _default_uri() -> str:
    mlflow = _mlflow()
    uri = mlflow.get_tracking_uri()
    # MLflow quotes the folder of its own default, which SQLAlchemy 2.0 doesn't undo.
    return uri if mlflow.is_tracking_uri_set() or not uri.startswith("sqlite:") else "mlflow.db"


def active_run() -> str | None:
    """The run that MLflow's own functions would log to, if it exists already."""
    run = _mlflow().active_run()
    return run.info.run_id if run else os.environ.get("MLFLOW_RUN_ID") or None


def autologs_validation() -> bool:
    _mlflow()
    from mlflow.utils.autologging_utils import autologging_is_disabled, get_autologging_config

    flavours = (x for x in ("keras", "tensorflow") if not autologging_is_disabled(x))
    return any(get_autologging_config(x, "log_every_epoch", True) for x in flavours)


def _initialize(path: Path) -> None:
    with failures.no_logs(logging.INFO):
        _mlflow().MlflowClient(uris.of_file(path))._tracking_client.store.engine.dispose()


def _pages(search: Callable[..., Any], **options: Any) -> Iterator[Any]:
    page = search(**options)
    yield from page
    while page.token:
        page = search(page_token=page.token, **options)
        yield from page
