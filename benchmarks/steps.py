"""One optimizer step, beside Keras's, Optax's and PyTorch's.

    python benchmarks/steps.py [adam] [twins] [floor] [sparse] [first] [state]
        [--only CLASS ...]

It runs on the backend that KERAS_BACKEND names, and needs neither MLflow nor another backend.
"""

import argparse
import contextlib
import importlib.util
import itertools
from typing import Any

import keras
from kopt.experiments.training.backend import devices
from steppers import BACKEND, Shapes, keras_step, optax_step, sparse_step, torch_step
from timing import clock, machine, race, report, summarize

import kopt

WIDTHS = (8, 12, 16, 20, 24, 28, 32, 36, 40)
SHAPES: dict[str, Shapes] = {
    "large": [(2048, 2048)] * 4,
    "MLP": [(784, 256), (256,), (256, 128), (128,), (128, 10), (10,)],
    "equal": [(64, 64)] * 40,
    # A small CNN: sixteen convolutions, each with the two vectors of its normalization.
    "unequal": [x for a, b in itertools.pairwise(WIDTHS) for x in [(3, 3, a, b), (b,), (b,)] * 2],
}
TWINS = sorted(
    {*kopt.__all__} & {*dir(keras.optimizers)} - {"Optimizer", "LossScaleOptimizer", "schedules"}
)


def has(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def adam() -> None:
    for case, shapes in SHAPES.items():
        rivals = {
            "kopt": keras_step(kopt.Adam(), shapes),
            "Keras": keras_step(keras.optimizers.Adam(), shapes),
        }
        if BACKEND == "tensorflow" or (BACKEND == "torch" and case == "large"):
            rivals["kopt, jit_compile=True"] = keras_step(kopt.Adam(), shapes, True)
            rivals["Keras, jit_compile=True"] = keras_step(keras.optimizers.Adam(), shapes, True)
        if BACKEND == "jax" and has("optax"):
            rivals["Optax"] = optax_step("adam", shapes)
        if BACKEND == "torch":
            rivals["PyTorch, fused"] = torch_step(lambda t, w: t.optim.Adam(w, fused=True), shapes)
        report(f"Adam step, {case}", race(rivals, 7, 0.05))


def twins() -> None:
    modes = {"": False, ", XLA": True} if BACKEND == "tensorflow" else {"": False}
    print(f"\n{'Keras’s time ÷ kopt’s':<21}", end="")
    print("".join(f"{case + mode:>13}" for mode in modes for case in SHAPES))
    for name in CLASSES:
        print(f"  {name:<19}", end="")
        for xla, (case, shapes) in itertools.product(modes.values(), SHAPES.items()):
            if case == "large":
                # Muon's time grows with the cube of a side.
                shapes = [(512, 512)] * 2 if name == "Muon" else shapes[:2]
            # Keras's Muon takes only matrices, so both get them.
            if name == "Muon":
                shapes = [(9 * x[2], x[3]) if len(x) == 4 else x for x in shapes]
            ours, theirs = (
                keras_step(getattr(home, name)(), shapes, xla) for home in (kopt, keras.optimizers)
            )
            found = race({"kopt": ours, "Keras": theirs}, 9, 0.02)
            print(f"{found['Keras'].median / found['kopt'].median:13.2f}", end="", flush=True)
        print()


class OnlyCounts(keras.optimizers.SGD):
    def apply(self, grads: object, trainable_variables: object = None) -> None:
        self.iterations.assign_add(1)


class Simplest(kopt.Optimizer):
    """All of kopt's machinery, around next to no arithmetic."""

    elementwise = packable = True

    def rule(self, g: Any, w: Any, state: Any, h: Any) -> Any:
        return h.learning_rate * g, state


def floor() -> None:
    """What a step costs before its rule does any work."""
    optimizers = {"an empty step": OnlyCounts(), "kopt": Simplest()}
    for name in ("SGD", "Adagrad", "Adam"):
        optimizers[f"kopt's {name}"] = getattr(kopt, name)()
        optimizers[f"Keras's {name}"] = getattr(keras.optimizers, name)()
    rivals = {name: keras_step(x, SHAPES["unequal"]) for name, x in optimizers.items()}
    report("Steps on unequal, beside kopt with the simplest rule", race(rivals, 15, 0.02))


def sparse_cell(ours: object, theirs: object, rows: int, xla: bool) -> str:
    import tensorflow as tf

    rivals = {"kopt": sparse_step(ours, (200_000, 32), rows, xla)}
    # XLA refuses some of Keras's sparse steps.
    with contextlib.suppress(tf.errors.InvalidArgumentError):
        step = sparse_step(theirs, (200_000, 32), rows, xla)
        step()
        rivals["Keras"] = step
    times = {name: f"{x.median * 1e3:.3g}" for name, x in race(rivals, 5, 0.02).items()}
    return f"{times['kopt']} / {times.get('Keras', 'fails')}"


def sparse() -> None:
    if BACKEND != "tensorflow":
        return
    cases = list(itertools.product([1024, 65_536], [False, True]))
    print("\nSparse steps on a table of 200,000×32, with the lookup: kopt's ms, and Keras's")
    print(f"{'':<21}" + "".join(f"{f'{n} rows' + (', XLA' if x else ''):>18}" for n, x in cases))
    for name in CLASSES:
        if name == "Muon":
            continue  # Both hand a table to AdamW.
        for settings in [{}, {"lazy": True}] if name == "Adam" else [{}]:
            print(f"  {name + (', lazy' if settings else ''):<19}", end="")
            for rows, xla in cases:
                pair = getattr(kopt, name)(**settings), getattr(keras.optimizers, name)()
                print(f"{sparse_cell(*pair, rows, xla):>18}", end="")
            print(flush=True)


def first() -> None:
    seconds: dict[str, list[float]] = {"kopt": [], "Keras": []}
    for _, (name, home) in itertools.product(
        range(3), [("kopt", kopt), ("Keras", keras.optimizers)]
    ):
        seconds[name].append(clock(lambda home=home: keras_step(home.Adam(), SHAPES["unequal"])()))
    report("Time to the first Adam step, unequal", {k: summarize(x) for k, x in seconds.items()})


def state() -> None:
    for jit_compile in [False, True] if BACKEND == "torch" else [False]:
        rivals = {
            dtype or "kopt": keras_step(kopt.Adam(state_dtype=dtype), SHAPES["large"], jit_compile)
            for dtype in (None, "bfloat16", "int8")
        }
        report(f"Adam step with small state, large, {jit_compile=}", race(rivals))


if __name__ == "__main__":
    sections = {x.__name__: x for x in (adam, twins, floor, sparse, first, state)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(sections))
    parser.add_argument("--only", nargs="+", default=TWINS, choices=TWINS)
    arguments = parser.parse_args()
    CLASSES = arguments.only
    print(f"{machine()}; Keras {keras.__version__} on {BACKEND} ({devices.name()})")
    for section in arguments.sections:
        sections[section]()
