"""How a run is written as MLflow's params, tags and metrics, and read back."""

import ast
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..errors import KoptError
from ..records import (
    FIXED_LENGTH,
    FORMAT,
    FRESH_STATISTICS,
    RATE,
    Entry,
    Result,
    Run,
    Study,
    Trial,
    metric_name,
)
from .client import Point

_OWN_PARAMS = ("optimizer", "contender", "study", "seed", "batch_size", "schedule", "epochs")
_FACTS: tuple[str, ...] = ("compiled_as", "runner", "device", "timing", "version.")
_FACTS += ("kopt.compile", "kopt.imports", FIXED_LENGTH, FRESH_STATISTICS)


def points(name: str, values: Iterable[float], first_step: int) -> Iterator[Point]:
    # MLflow would store inf as the largest finite number.
    for step, value in enumerate(values, first_step):
        yield name, value if math.isfinite(value) else math.nan, step


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def as_stored(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    """What is read back once these have been logged."""
    return {k: _literal(str(x)) for k, x in sorted(hyperparameters.items()) if k not in _OWN_PARAMS}


def membership(study: Study) -> str:
    """The tag of the runs that a comparison has used. A run can be in several."""
    return f"kopt.in.{study.comparison}"


def check_format(version: int) -> None:
    if version > FORMAT:
        raise KoptError("These runs were logged by a newer kopt. Upgrade it to read them.")


def _migrated(tags: dict[str, str]) -> dict[str, Any]:
    """Before format 3, two facts stood only in a run's code."""
    check_format(version := int(tags["kopt.format"]))
    signs = {FIXED_LENGTH: r"\b(decay_)?steps=", FRESH_STATISTICS: "refresh_batch_norm=True"}
    found = [
        name for name, sign in signs.items() if version < 3 and re.search(sign, tags["kopt.code"])
    ]
    return tags | dict.fromkeys(found, "true")


def decode(stored: Any) -> Run:
    """A run with the last point of each curve, which is all that a search returns."""
    params, tags, metrics = stored.data.params, _migrated(stored.data.tags), stored.data.metrics
    is_summary = re.compile(r"test_.*|compile_seconds|other_seconds|state_bytes|batches").fullmatch
    result = Result(
        as_stored(params),
        {name: [x] for name, x in metrics.items() if not is_summary(name)},
        {name: x for name, x in metrics.items() if is_summary(name)},
        {name: x for name, x in tags.items() if name.startswith(_FACTS)},
        tags["diverged"] == "true",
        tags.get("error"),
    )
    names, batch_size = (params["contender"], params["optimizer"]), _literal(params["batch_size"])
    entry = Entry(tags["kopt.contender"], *names, batch_size, params["schedule"])
    steps = json.loads(tags.get("kopt.steps", "null"))
    trial = Trial(tags["phase"], int(params["seed"]), json.loads(tags["kopt.tuned"]), steps)
    return Run(tags["kopt.trial"], entry, trial, result, tags["kopt.code"], stored.info.run_id)


def name_of(run: Run) -> str:
    """Such as `adam: tune, rate 0.0133`, or `adam: replicate 3, rate 0.0133`."""
    trial, rate = run.trial, run.result.hyperparameters.get(RATE)
    named = {"race": f"replicate {trial.seed}", "short": f"{trial.steps} steps"}
    what = named.get(trial.phase, trial.phase)
    return f"{run.entry.name[:150]}: {what}" + (
        f", rate {rate:g}" if isinstance(rate, float) else ""
    )


def encode(
    run: Run, study: Study, inputs: str
) -> tuple[list[Point], dict[str, Any], dict[str, str]]:
    """A run's metrics, params and tags."""
    entry, trial, result = run.entry, run.trial, run.result
    contender = entry.optimizer, entry.name, study.key, trial.seed, entry.batch_size, entry.schedule
    params = dict(zip(_OWN_PARAMS, (*contender, study.epochs), strict=True))
    tags = {
        "phase": trial.phase,
        "diverged": str(result.diverged).lower(),
        "legend": entry.name,
        "kopt.format": str(FORMAT),
        "kopt.trial": run.key,
        "kopt.inputs": inputs,
        "kopt.contender": entry.key,
        "kopt.tuned": json.dumps(trial.tuned),
        "kopt.code": run.code,
        **({"kopt.steps": str(trial.steps)} if trial.steps else {}),
        membership(study): "true",
        **result.facts,
        **({"error": result.error} if result.error else {}),
    }
    steps = len(result.curves.get("val_loss", ()))
    series = {**result.curves, **{name: [x] for name, x in result.summary.items()}}
    metrics = [
        p for name, xs in series.items() for p in points(metric_name(name), xs, steps - len(xs))
    ]
    return metrics, {**result.hyperparameters, **params}, tags
