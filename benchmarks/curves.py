"""Builds a truth table for `few_fits.py`:

    python benchmarks/curves.py TASK OPTIMIZER... [--rungs 16] [--looks 8] [--bfloat16]

Each optimizer is added to the table in `curves/`, so several commands can share the work.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import keras
import numpy as np
from costly import TASKS, Task, compiled, validation_loss

import kopt

SEEDS, RUNG = 3, 10**0.25


class Runs:
    """One optimizer, compiled once. Its rate is set for each step, as a schedule would set it."""

    def __init__(
        self, task: Task, optimizer: kopt.Optimizer, firsts: list[list[np.ndarray]]
    ) -> None:
        self._task, self._firsts, self.optimizer = task, firsts, optimizer
        self._model = compiled(task.build(), self.optimizer)

    def losses(self, rate: float, steps: int, seed: int, looks: int) -> list[float]:
        task, model, optimizer = self._task, self._model, self.optimizer
        model.set_weights(self._firsts[seed])
        optimizer.reset()
        rng, examples = np.random.default_rng(seed), len(task.train[1])
        passes = [rng.permutation(examples) for _ in range(steps * task.batch_size // examples + 1)]
        order = np.concatenate(passes)[: steps * task.batch_size].reshape(
            looks, -1, task.batch_size
        )
        heights = keras.ops.convert_to_numpy(
            kopt.schedules.WarmupCosine(1.0, steps=steps)(np.arange(steps))
        )
        rates = iter(rate * (np.ones(steps) if optimizer.keeps_average else heights))
        found = []
        for batches in order:
            optimizer.swap_weights(averaged=False)
            for rows in batches:
                optimizer.learning_rate = next(rates)
                model.train_on_batch(
                    *keras.tree.map_structure(lambda x, rows=rows: x[rows], task.train)
                )
            optimizer.swap_weights(averaged=True)
            found.append(validation_loss(model, task))
        return found


def first_weights(task: Task, seed: int) -> list[Any]:
    keras.utils.set_random_seed(seed)
    return task.build().get_weights()


def ladder(optimizer: kopt.Optimizer, task: Task, rungs: int) -> list[float]:
    """Around the rate that is to this optimizer's range as the user's is to AdamW's."""
    ratio = np.sqrt(np.prod(optimizer.rate_range) / np.prod(kopt.AdamW.rate_range))
    rates = task.rate * ratio * RUNG ** (np.arange(rungs) - rungs // 6)
    return [*rates, optimizer.get_config()["learning_rate"]]


def add(file: Path, own: dict[str, Any], **shared: Any) -> None:
    old = dict(np.load(file)) if file.exists() else {}
    np.savez_compressed(file, **{k: [*old.get(k, ()), x] for k, x in own.items()}, **shared)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("optimizers", nargs="+")
    parser.add_argument("--rungs", type=int, default=16)
    parser.add_argument("--looks", type=int, default=8)
    parser.add_argument("--bfloat16", action="store_true", help="for a matrix rule's products")
    arguments = parser.parse_args()
    task = TASKS[arguments.task]()
    lengths = [task.steps // 16, task.steps // 4, task.steps]
    firsts = [first_weights(task, seed) for seed in range(SEEDS)]
    file = Path(__file__).with_name("curves") / f"{arguments.task}.npz"
    for name in arguments.optimizers:
        optimizer = getattr(kopt, name)(
            **{"matmul_dtype": "bfloat16"} if arguments.bfloat16 else {}
        )
        runs, rates = Runs(task, optimizer, firsts), ladder(optimizer, task, arguments.rungs)
        cells = itertools.product(lengths, rates, range(SEEDS))
        found = [runs.losses(rate, steps, seed, arguments.looks) for steps, rate, seed in cells]
        loss = np.reshape(found, (len(lengths), len(rates), SEEDS, -1)).astype("float32")
        own = {"optimizers": name, "rates": rates, "loss": loss}
        add(file, own, steps=lengths, users_rate=task.rate)
        print(f"{name} is done.", flush=True)
