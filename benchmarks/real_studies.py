"""A real study in the time of ten fits, beside three rates by hand and Optuna with pruning:

    KERAS_BACKEND=jax python benchmarks/real_studies.py TASK [SEEDS]

A fit is the user's own, with building and compiling. Each way's answer is then trained in that fit,
from seeds that no study has seen.
"""

import contextlib
import functools
import math
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import optuna
from costly import TASKS, Task, compiled, validation_loss
from kopt.experiments import Problem, compare
from timing import clock

import kopt

FITS, LOOKS = 10, 8
Make = Callable[[], keras.Optimizer]


def epochs_of(task: Task) -> int:
    return round(task.steps / math.ceil(len(task.train[1]) / task.batch_size))


def own_fit(task: Task, make: Make, seed: int, **options: Any) -> float:
    keras.utils.set_random_seed(seed)
    model = compiled(task.build(), make())
    model.fit(*task.train, task.batch_size, epochs_of(task), verbose=0, **options)
    return validation_loss(model, task)


def scheduled(name: str, rate: float) -> Make:
    return lambda: getattr(kopt, name)(kopt.schedules.WarmupCosine(rate))


def with_kopt(task: Task, seconds: float) -> tuple[str, Make]:
    splits = task.train, task.validation, task.validation
    problem = Problem(task.build, *splits, epochs=epochs_of(task), batch_size=task.batch_size)
    result = compare(problem, budget=seconds, verbose=False)
    print(result, file=sys.stderr)
    return f"{result.advised.entry.name} at {result.advised.setting.rate:g}", result.best_optimizer


def by_hand(task: Task, seconds: float) -> tuple[str, Make]:
    rates = [task.rate * factor for factor in (1, 3, 10)]
    best = min(rates, key=lambda rate: own_fit(task, scheduled("AdamW", rate), 0))
    return f"adamw at {best:g}", scheduled("AdamW", best)


def with_optuna(task: Task, seconds: float) -> tuple[str, Make]:
    """TPE and Hyperband, over kopt's three favourites and three decades around the user's rate."""
    end, every = time.monotonic() + seconds, max(1, epochs_of(task) // LOOKS)

    def loss(trial: optuna.Trial) -> float:
        def look(epoch: int, logs: dict[str, float]) -> None:
            if "val_loss" in logs:
                trial.report(logs["val_loss"], (epoch + 1) // every)
            if trial.should_prune() or time.monotonic() > end:
                raise optuna.TrialPruned

        name = trial.suggest_categorical("optimizer", ["AdamW", "Muon", "SOAP"])
        rate = trial.suggest_float("rate", task.rate / 10, task.rate * 100, log=True)
        options = {
            "validation_data": task.validation,
            "validation_batch_size": 256,
            "validation_freq": every,
        }
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=look)]
        return own_fit(task, scheduled(name, rate), 0, callbacks=callbacks, **options)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pruner, sampler = optuna.pruners.HyperbandPruner(1, LOOKS), optuna.samplers.TPESampler(seed=0)
    study = optuna.create_study(study_name="study", sampler=sampler, pruner=pruner)
    study.enqueue_trial({"optimizer": "AdamW", "rate": task.rate})
    study.optimize(loss, timeout=seconds)
    name, rate = study.best_params["optimizer"], study.best_params["rate"]
    return f"{name.lower()} at {rate:.3g}", scheduled(name, rate)


def main(name: str, seeds: str = "3") -> None:
    task = TASKS[name]()
    one_fit = clock(functools.partial(own_fit, task, lambda: kopt.AdamW(task.rate), 0))
    print(f"One fit takes {one_fit:.1f} s.", flush=True)
    for title, way in {"kopt": with_kopt, "By hand": by_hand, "Optuna": with_optuna}.items():
        start = time.monotonic()
        answer, make = way(task, FITS * one_fit)
        spent = (time.monotonic() - start) / one_fit
        losses = [own_fit(task, make, 100 + seed) for seed in range(int(seeds))]
        error = np.std(losses, ddof=1) / len(losses) ** 0.5
        print(
            f"| {title} | {answer} | {np.mean(losses):.3f} ±{error:.3f} | {spent:.1f} |", flush=True
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main(*sys.argv[1:])
