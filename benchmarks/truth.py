"""Truth tables: every default contender at every rate on many replicates, for `verdict.py`."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

RUNGS, REPLICATES = 12, 48
# The simple protocol keeps to one split, where it needs a tuning seed and five more.
SPLITS, SEEDS = 5, 6


@dataclass
class Table:
    """One contender's validation losses: a row for each rate, and a last one for its defaults.

    `decayed` has a column for each replicate, and `constant` one for each seed of each split.
    """

    low: float
    high: float
    default: float
    rates: list[float]
    decayed: Any
    constant: Any

    def row(self, tuned: dict[str, float]) -> int:
        """That of the nearest rate."""
        if not tuned:
            return len(self.rates)
        return min(
            range(len(self.rates)),
            key=lambda i: abs(math.log(self.rates[i] / tuned["learning_rate"])),
        )


def load(file: Path) -> tuple[dict[str, Table], np.ndarray]:
    """The tables, and the best decayed setting's losses in the columns of `constant`."""
    with np.load(file) as stored:
        about = json.loads(str(stored["about"]))
        arrays = {key: stored[key].astype("float64") for key in stored if key != "about"}
    tables = {
        name: Table(*x, arrays[f"{name}.decayed"], arrays[f"{name}.constant"])
        for name, x in about.items()
    }
    return tables, arrays["anchor"]


def _problem(name: str) -> Any:
    from kopt.experiments import Problem, problems
    from kopt.experiments.problems.models import mlp
    from sklearn.datasets import make_friedman1

    if name != "friedman":
        return problems.load(name)
    x, y = make_friedman1(1000, noise=1.0, random_state=0)
    return Problem(lambda: mlp(10, (32, 32), None), ((x - 0.5) * 12**0.5, (y[:, None] - 14.4) / 5))


def build(name: str, file: Path) -> None:
    from kopt.experiments.contenders.contender import line_up
    from kopt.experiments.records import Trial
    from kopt.experiments.training.trainer import Trainer

    problem = _problem(name)
    trainer = Trainer(problem)
    fresh = [(problem.on_one_split(seed), seed) for seed in range(REPLICATES)]
    shared = [(split, 100 + seed) for split, _ in fresh[:SPLITS] for seed in range(SEEDS)]

    def losses(contender: Any, tuned: dict[str, float], columns: list[Any]) -> list[float]:
        """As `Trainer.run` finds them, without its evaluation after every epoch."""
        found = []
        for split, seed in columns:
            trainer.runner.shared.problem = split
            first = trainer.first_values(seed)
            training, _ = trainer.runner.start(contender, Trial("race", seed, tuned))
            trainer.runner.load(first)
            trainer.runner.fit(training, None, [])
            size = problem.evaluation_batch_size("full")
            loss = trainer.runner.evaluate(split.validation, size)["loss"]
            is_finite = math.isfinite(loss) and math.isfinite(training.measured["update_norm"])
            found.append(loss if is_finite else math.inf)
        return found

    about, arrays, best = {}, {}, []
    line_ups = (line_up(problem, "default", None, x, problem.epochs) for x in (None, "constant"))
    for decayed, constant in zip(*line_ups, strict=True):
        low, high = decayed.spec.rate_range

        def rate(rung: int, low: float = low, high: float = high) -> float:
            return float(f"{low * (high / low) ** ((rung + 0.5) / RUNGS):.3g}")

        rows = {k: losses(decayed, {"learning_rate": rate(k)}, fresh) for k in range(RUNGS)}
        # Outward, until the best rate has three on either side.
        while len(rows) < RUNGS + 8:
            top = min(rows, key=lambda k: np.mean(np.log(rows[k])))
            if not (missing := {*range(top - 3, top + 4)} - rows.keys()):
                break
            rows |= {k: losses(decayed, {"learning_rate": rate(k)}, fresh) for k in missing}
        settings = [{"learning_rate": rate(k)} for k in sorted(rows)] + [{}]
        table = [rows[k] for k in sorted(rows)] + [losses(decayed, {}, fresh)]
        default = decayed.hyperparameters({})["learning_rate"]
        about[decayed.name] = [low, high, default, [rate(k) for k in sorted(rows)]]
        arrays[f"{decayed.name}.decayed"] = table
        arrays[f"{decayed.name}.constant"] = [losses(constant, x, shared) for x in settings]
        means = np.log(table).mean(1)
        best.append((means.min(), decayed.name, decayed, settings[means.argmin()]))
        print(f"{name}: {decayed.name} {math.exp(means.min()):.4g}", flush=True)
    arrays["anchor"] = losses(*min(best)[2:], shared)
    compact = {key: np.array(x, "float32") for key, x in arrays.items()}
    np.savez_compressed(file, about=json.dumps(about), **compact)
