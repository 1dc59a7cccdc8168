"""Replays the real protocol under a budget of a few fits, beside Optuna's Hyperband.

    python benchmarks/few_fits.py [FOLDER] [--fits 5 10 30] [--studies 30]

The folder holds truth tables as `.npz` files. Each has `optimizers`, their `rates` (a ladder, and
then the default), three lengths in `steps`, and `loss[optimizer, length, rate, seed, look]`: the
validation loss after equal parts of a run, and NaN if it diverged. It may have `users_rate`, the
rate of the AdamW that the model comes compiled with. Otherwise that is AdamW's default.
"""

import argparse
import contextlib
import math
from pathlib import Path
from typing import Any

import numpy as np
from kopt.experiments.analysis.leaderboard import Leaderboard
from kopt.experiments.api.planning import likely_first, rates_for
from kopt.experiments.contenders.registry import BUILT_IN
from kopt.experiments.errors import OutOfTimeError
from kopt.experiments.protocol.allowance import Fits, Length
from kopt.experiments.protocol.racing import Racing
from kopt.experiments.protocol.sampler import Sampler
from kopt.experiments.records import RATE, Entry, Objective, Result, Run, Study, Trial

OWN, TRIALS = "yours", 12


class Table:
    def __init__(self, file: Path) -> None:
        with np.load(file) as stored:
            self.names = [str(x).lower() for x in stored["optimizers"]]
            self.rates, self.steps = stored["rates"], stored["steps"]
            self.loss = np.nan_to_num(
                stored["loss"].astype("float64"), nan=math.inf, posinf=math.inf
            )
            self.users_rate = float(stored.get("users_rate", 1e-3))
        self.truth = self.loss[:, -1, :, :, -1].mean(-1)

    def place(self, name: str, rate: float | None) -> tuple[int, int]:
        """The optimizer, and its nearest rate. The user's own stands for AdamW at their rate."""
        if name == OWN:
            name, rate = "adamw", self.users_rate
        i = self.names.index(name)
        return i, int(np.abs(np.log(self.rates[i] / rate)).argmin()) if rate else -1

    def curve(self, name: str, rate: float | None, steps: int, seed: int) -> np.ndarray:
        (i, j), length = self.place(name, rate), np.abs(np.log(self.steps / steps)).argmin()
        return self.loss[i, length, j, seed % self.loss.shape[3]]

    def regret(self, name: str, rate: float | None) -> float:
        """A setting that diverges counts as 100%."""
        return min(1.0, self.truth[self.place(name, rate)] / self.truth.min() - 1)


def scouting(table: Table, fits: float, seed: int) -> float:
    """No run stops early here, though a hopeless one would in a real study."""
    whole, users = int(table.steps[-1]), (table.users_rate, BUILT_IN["adamw"].rate_range)
    samplers = {OWN: Sampler({}, TRIALS, {})}
    for name in sorted(table.names, key=lambda x: likely_first(BUILT_IN[x])):
        rates, start = rates_for(BUILT_IN[name].rate_range, users)
        samplers[name] = Sampler({RATE: rates}, TRIALS, {}, start=start)
    lengths = dict.fromkeys(samplers, Length(whole, whole))
    protocol = Racing(samplers, Objective(), None, OWN, Fits(fits), lengths)
    history: dict[str, list[Run]] = {name: [] for name in samplers}

    def run(name: str, trial: Trial) -> Run:
        steps, rate = trial.steps or whole, trial.tuned.get(RATE)
        loss = table.curve(name, rate, steps, seed + trial.seed)[-1]
        used = {RATE: rate or table.rates[table.place(name, None)]}
        result = Result(used, {"val_loss": [loss]}, {"batches": steps}, diverged=loss == math.inf)
        return Run("", Entry(name, name, name, 0, ""), trial, result, "")

    with contextlib.suppress(OutOfTimeError):
        while waves := protocol.ask(history).waves:
            for name, trial in (wanted for wave in waves for wanted in wave):
                history[name].append(run(name, trial))
    study = Study("", "", 1, TRIALS, None, list(samplers), None, "", current=OWN, finished=False)
    advised = Leaderboard(study, [x for own in history.values() for x in own]).advised
    return table.regret(advised.entry.name, advised.setting.tuned.get(RATE)) if advised else 1.0


def hyperband(table: Table, fits: float, seed: int) -> float:
    """TPE over the optimizer and the rate. It starts from the user's own setting too."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    looks, whole = table.loss.shape[-1], int(table.steps[-1])
    pruner = optuna.pruners.HyperbandPruner(1, looks)
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(study_name=str(seed), sampler=sampler, pruner=pruner)
    study.enqueue_trial({"optimizer": "adamw", "adamw": table.users_rate})
    left, finished = fits * looks, []

    def loss(trial: Any) -> float:
        nonlocal left
        name = trial.suggest_categorical("optimizer", table.names)
        ladder = table.rates[table.names.index(name)]
        rate = trial.suggest_float(name, ladder.min(), ladder.max(), log=True)
        for look, value in enumerate(np.minimum(table.curve(name, rate, whole, seed), 1e9), 1):
            if (left := left - 1) < 0:
                study.stop()
                raise optuna.TrialPruned
            trial.report(value, look)
            if look < looks and trial.should_prune():
                raise optuna.TrialPruned
        finished.append((value, name, rate))
        return value

    study.optimize(loss, 100_000)
    return table.regret(*min(finished)[1:])


def by_hand(table: Table, fits: float, seed: int) -> float:
    """AdamW at the user's rate, and then at three times, a third, nine times that, and so on."""
    rates = [table.users_rate * 3.0 ** ((k + 1) // 2 * (-1) ** (k + 1)) for k in range(int(fits))]
    best = min(rates, key=lambda x: table.curve("adamw", x, table.steps[-1], seed)[-1])
    return table.regret("adamw", best)


def mean_regret(way: Any, table: Table, fits: float, studies: int = 30) -> float:
    """Only Optuna draws random numbers. The others need one study for each seed of the table."""
    seeds = range(studies if way is hyperband else table.loss.shape[3])
    return float(np.mean([way(table, fits, seed) for seed in seeds]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).with_name("curves"))
    parser.add_argument("--fits", nargs="+", type=float, default=[5, 10, 30])
    parser.add_argument("--studies", type=int, default=30)
    arguments = parser.parse_args()
    tables = {file.stem: Table(file) for file in sorted(arguments.folder.glob("*.npz"))}
    print(f"| Way | Fits | {' | '.join(tables)} | Mean |\n{'|---' * (len(tables) + 3)}|")
    for title, way in {"kopt": scouting, "Optuna": hyperband, "By hand": by_hand}.items():
        for fits in arguments.fits:
            found = [mean_regret(way, x, fits, arguments.studies) for x in tables.values()]
            cells = " | ".join(f"{x:.1%}" for x in (*found, np.mean(found)))
            print(f"| {title} | {fits:g} | {cells} |", flush=True)
