"""The results table for the built-in problems, and MNIST-1D's published accuracies.

python benchmarks/suite.py run [PROBLEM]... --data-dir DIR     in a folder for its MLflow store
python benchmarks/suite.py table                               in the same folder
python benchmarks/suite.py times --data-dir DIR                likewise
python benchmarks/suite.py mnist1d
"""

import argparse
import collections
import functools
import itertools
import math
from pathlib import Path
from typing import Any

from kopt.experiments.cli import quiet

quiet.configure()

import numpy as np  # noqa: E402
from kopt.experiments import Comparison, Problem, compare, problems  # noqa: E402
from kopt.experiments.contenders.contender import line_up  # noqa: E402
from kopt.experiments.problems.builtin import mnist1d  # noqa: E402
from kopt.experiments.records import Trial  # noqa: E402
from kopt.experiments.storage import archive  # noqa: E402
from kopt.experiments.storage.client import Client  # noqa: E402
from kopt.experiments.training.trainer import Trainer  # noqa: E402

OPTIMIZERS = ["momentum", "adam", "muon", "soap", "shampoo", "schedulefreeadamw", "prodigy"]
TIMED = ["muon", "soap", "shampoo"]
SLOW = ["mnist1d-mlp", "mnist1d-cnn", "mnist1d-transformer", "fashion-mlp", "fashion-cnn"]
PUBLISHED = {"linear": 31.5, "mlp": 65.1, "cnn": 92.3}


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def run(names: list[str], data_dir: Path | None) -> None:
    for name in names or problems.BUILT_IN:
        is_large = name.startswith("fashion")
        problem = problems.load(name, data_dir if is_large else None)
        seeds = 4 if name in SLOW else None
        compare(problem, OPTIMIZERS, trials=8, seeds=seeds, epochs=1 if is_large else None)


def table() -> None:
    store, losses = Client(), []
    styles = {"best": "**{:.3g}**", "tied": "{:.3g} =", "undecided": "{:.3g}", "worse": "{:.3g} ✗"}
    for experiment, study in archive.latest(store, problems.BUILT_IN):
        curves = functools.partial(archive.with_curves, store)
        found = Comparison(study, archive.runs_of(store, experiment, study), curves)
        standings, top = {x.entry.name: x for x in found.standings}, found.rows[0]
        cells = [
            styles.get(standings[x].verdict, "diverged").format(standings[x].mean("val_loss"))
            for x in OPTIMIZERS
        ]
        replicates = str(top["replicates"])
        score = top.get("test_accuracy", math.nan)
        losses.append(
            [study.problem, *cells, replicates, "" if math.isnan(score) else f"{score:.1%}"]
        )
    print_table(["problem", *OPTIMIZERS, "best's replicates", "best's test accuracy"], losses)


def times(data_dir: Path | None, replicates: int = 3) -> None:
    """Each contender's best setting again, taking turns."""
    store, rows = Client(), []
    for experiment, study in archive.latest(store, problems.BUILT_IN):
        found = Comparison(study, archive.runs_of(store, experiment, study))
        tuned = {x.entry.name: x.setting.tuned for x in found.standings}
        problem = problems.load(study.problem, data_dir if "fashion" in study.problem else None)
        trainer, runs = Trainer(problem), collections.defaultdict(list)
        contenders = line_up(problem, ["adam", *TIMED], None, None, study.epochs)
        for seed, x in itertools.product(range(1, replicates + 1), contenders):
            runs[x.name].append(trainer.run(x, Trial("race", seed, tuned[x.name])).curves)
        target = np.mean([x["val_loss"][-1] for x in runs["adam"]])
        adams, *seconds = (seconds_to(target, own) for own in runs.values())
        rows.append([study.problem, *(f"{x / adams:.1f}" if x else "never" for x in seconds)])
    print_table(["time over Adam's", *TIMED], rows)


def seconds_to(target: float, curves: list[Any]) -> float:
    reached = np.flatnonzero(np.mean([x["val_loss"] for x in curves], axis=0) <= target * 1.0001)
    return np.median([x["train_seconds"][reached[0]] for x in curves]) if len(reached) else 0.0


def published_accuracy(kind: str, seeds: int = 5) -> list[float]:
    """Adam at 0.01 for 6,000 steps of 100, on all 4,000 training examples."""
    data = mnist1d.arrays()
    test = data["x_test"], data["y_test"]
    problem = Problem(lambda: mnist1d.build(kind), (data["x"], data["y"]), test, test)
    trainer, (contender,) = (
        Trainer(problem),
        line_up(problem, "adam(learning_rate=0.01)", 100, "constant", 150),
    )
    runs = [trainer.run(contender, Trial("final", seed, {})) for seed in range(1, seeds + 1)]
    return [100 * run.summary["test_accuracy"] for run in runs]


def reproduce() -> None:
    rows = []
    for kind, published in PUBLISHED.items():
        found = published_accuracy(kind)
        rows.append(
            [kind, f"{published}%", f"{np.mean(found):.1f}% ({min(found):.1f} to {max(found):.1f})"]
        )
    print_table(["model", "published", "kopt, 5 seeds"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["run", "table", "times", "mnist1d"])
    parser.add_argument("problems", nargs="*")
    parser.add_argument("--data-dir", type=Path)
    arguments = parser.parse_args()
    if arguments.what == "run":
        run(arguments.problems, arguments.data_dir)
    elif arguments.what == "times":
        times(arguments.data_dir)
    else:
        {"table": table, "mnist1d": reproduce}[arguments.what]()
