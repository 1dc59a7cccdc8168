"""Replays the real protocol on truth tables, beside tuning on one split and Optuna's TPE.

    python benchmarks/verdict.py [PROBLEM]... [--tables FOLDER] [--studies 300]

A table that the folder lacks is built first, which takes 5 to 15 minutes on one core. A replay
draws its replicates from the table's with replacement, so its means are the exact truth.
"""

import argparse
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import truth
from kopt.experiments.analysis import statistics
from kopt.experiments.analysis.leaderboard import Leaderboard
from kopt.experiments.protocol.racing import Racing
from kopt.experiments.protocol.sampler import Sampler
from kopt.experiments.records import RATE, Entry, Objective, Result, Run, Study
from truth import Table

DESIGN, HELD_OUT = ["digits", "friedman"], ["breast-cancer", "diabetes", "sparse"]
Tables = Mapping[str, Table]


class Outcome(NamedTuple):
    """The recommended contender and its row of the table, those called worse, and the runs."""

    winner: str
    row: int
    worse: set[str] | None
    runs: int


def racing(tables: Tables, rng: np.random.Generator) -> Outcome:
    columns = rng.integers(truth.REPLICATES, size=1000)
    samplers = {
        name: Sampler({RATE: (x.low, x.high)}, truth.RUNGS, {}) for name, x in tables.items()
    }
    protocol, history = Racing(samplers, Objective()), {name: [] for name in tables}
    while waves := protocol.ask(history).waves:
        for name, trial in (wanted for wave in waves for wanted in wave):
            table = tables[name]
            loss = float(table.decayed[table.row(trial.tuned), columns[trial.seed]])
            result = Result({RATE: table.default}, {"val_loss": [loss]}, diverged=loss == math.inf)
            history[name].append(Run("", Entry(name, name, name, 0, ""), trial, result, ""))
    runs = [run for own in history.values() for run in own]
    board = Leaderboard(Study("", "", 1, truth.RUNGS, None, list(tables), None, ""), runs)
    worse = {x.entry.name for x in board.standings if x.verdict in ("worse", "diverged")}
    winner = board.best.entry.name
    return Outcome(winner, tables[winner].row(board.best.setting.tuned), worse, len(runs))


def one_split(tables: Tables, rng: np.random.Generator) -> Outcome:
    """At a constant rate, on one split: the best of 12 single runs, and then 5 seeds."""
    tuning, *seeds = rng.integers(truth.SPLITS) * truth.SEEDS + rng.permutation(truth.SEEDS)
    rows, losses = {}, {}
    for name, table in tables.items():
        rows[name] = int(table.constant[:-1, tuning].argmin())
        losses[name] = table.constant[rows[name], seeds]
    winner = min(losses, key=lambda name: losses[name].mean())
    reach = statistics.quantile(len(seeds), statistics.ERROR_RATE / math.comb(len(tables), 2))
    gaps = {
        k: statistics.gap(x, losses[winner], reach) for k, x in losses.items() if x.max() < math.inf
    }
    worse = {k for k in tables if k not in gaps or (gaps[k].low > 0 and gaps[k].estimate > 0.01)}
    return Outcome(winner, rows[winner], worse, len(tables) * (12 + 2 * len(seeds)))


def tpe(tables: Tables, rng: np.random.Generator, trials: int = 120) -> Outcome:
    """Over optimizer and rate, with decay, on one split and seed."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    column = rng.integers(truth.REPLICATES)

    def choice(trial: Any) -> tuple[str, int]:
        name = trial.suggest_categorical("optimizer", list(tables))
        rate = trial.suggest_float(name, tables[name].low, tables[name].high, log=True)
        return name, tables[name].row({RATE: rate})

    def loss(trial: Any) -> float:
        name, row = choice(trial)
        return min(tables[name].decayed[row, column], 1e9)

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=rng.integers(2**31)))
    study.optimize(loss, trials)
    return Outcome(*choice(optuna.trial.FixedTrial(study.best_params)), None, trials)


class Score(NamedTuple):
    regret: float
    found: float
    false: float
    runs: float


def replay(protocol: Callable[..., Outcome], file: Path, studies: int, seed: int = 0) -> Score:
    """A setting's true loss is its geometric mean. Regret is against the best of all settings.

    Who is truly behind is judged at the protocol's own schedule.
    """
    tables, anchor = truth.load(file)
    logs = {name: np.log(x.decayed).mean(1) for name, x in tables.items()}
    best = min(map(min, logs.values()))
    if protocol is one_split:
        logs = {k: best + np.log(x.constant / anchor).mean(1) for k, x in tables.items()}
    behind = {name: math.expm1(min(x) - min(map(min, logs.values()))) for name, x in logs.items()}
    far, near = (
        {k for k, x in behind.items() if x > 0.1},
        {k for k, x in behind.items() if x <= 0.03},
    )
    rng = np.random.default_rng(seed)
    outcomes = [protocol(tables, rng) for _ in range(studies)]
    # A setting that sometimes diverges would make the mean infinite, so a study counts up to 100%.
    regret = np.mean([min(1.0, math.expm1(logs[x.winner][x.row] - best)) for x in outcomes])
    verdicts = [x.worse for x in outcomes if x.worse is not None]
    found = np.mean([len(far & x) / len(far) for x in verdicts]) if far and verdicts else math.nan
    false = np.mean([bool(near & x) for x in verdicts]) if verdicts else math.nan
    return Score(regret, found, false, np.mean([x.runs for x in outcomes]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=DESIGN + HELD_OUT)
    parser.add_argument("--tables", type=Path, default=Path(__file__).with_name("tables"))
    parser.add_argument("--studies", type=int, default=300)
    arguments = parser.parse_args()
    arguments.tables.mkdir(exist_ok=True)
    print("| Problem | Protocol | Regret | Found | False | Runs |\n|---|---|---|---|---|---|")
    for problem in arguments.problems:
        file = arguments.tables / f"{problem}.npz"
        if not file.exists():
            truth.build(problem, file)
        for title, protocol in {"racing": racing, "one split": one_split, "TPE": tpe}.items():
            *shares, runs = replay(protocol, file, arguments.studies)
            cells = ["–" if math.isnan(x) else f"{x:.1%}" for x in shares]
            print(f"| {problem} | {title} | {' | '.join(cells)} | {runs:.0f} |", flush=True)
