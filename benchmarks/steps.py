"""One optimizer step, beside Keras's, Optax's, PyTorch's and the memory's own speed.

    python benchmarks/steps.py [adam] [twins] [first] [sparse] [matrix] [memory]

It runs on the backend that KERAS_BACKEND names, and needs neither MLflow nor, on JAX, TensorFlow.
"""

import importlib.util
import itertools
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from timing import clock, machine, race, report, summarize

import kopt

BACKEND = keras.backend.backend()
Shapes = list[tuple[int, ...]]
Step = Callable[[], object]
SHAPES: dict[str, Shapes] = {
    "4 tensors of 2048×2048": [(2048, 2048)] * 4,
    "MLP 784-256-128-10": [(784, 256), (256,), (256, 128), (128,), (128, 10), (10,)],
    "200 tensors of 64×64": [(64, 64)] * 200,
}
LARGE, MLP, MANY = SHAPES.values()


def arrays(shapes: Shapes, seed: int = 0) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, "float32") for shape in shapes]


def jax_step(update: Callable[..., Any], state: Any, shapes: Shapes) -> Step:
    """`update(state, gradients) -> state`, with the old state's memory reused as in `fit`."""
    import jax

    compiled, gradients, held = (
        jax.jit(update, donate_argnums=0),
        jax.device_put(arrays(shapes, 1)),
        [state],
    )

    def step() -> None:
        held[0] = jax.block_until_ready(compiled(held[0], gradients))

    return step


def keras_step(optimizer: Any, shapes: Shapes, xla: bool = False) -> Step:
    """`apply` as `fit` runs it."""
    weights = [keras.Variable(x) for x in arrays(shapes)]
    optimizer.build(weights)
    if BACKEND == "jax":
        state = [w.value for w in weights], [v.value for v in optimizer.variables]
        return jax_step(lambda s, g: optimizer.stateless_apply(s[1], g, s[0]), state, shapes)
    import tensorflow as tf

    # Gradients come from inside the graph, as in a model's step, and can't be folded away.
    apply = tf.function(lambda g: optimizer.apply(g, weights), jit_compile=xla, autograph=False)
    holders = [tf.Variable(x) for x in arrays(shapes, 1)]
    return tf.function(
        lambda: apply([x.read_value() for x in holders]), autograph=False
    ).get_concrete_function()


def optax_step(name: str, shapes: Shapes) -> Step:
    import jax
    import optax

    transform = optax.contrib.muon(1e-3) if name == "muon" else getattr(optax, name)(1e-3)
    weights = jax.device_put(arrays(shapes))

    def update(state: Any, gradients: Any) -> Any:
        updates, inner = transform.update(gradients, state[1], state[0])
        return optax.apply_updates(state[0], updates), inner

    return jax_step(update, (weights, transform.init(weights)), shapes)


def torch_step(build: Callable[[Any, Any], Any], shapes: Shapes) -> Step:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    weights = [torch.tensor(x, device=device, requires_grad=True) for x in arrays(shapes)]
    for w, g in zip(weights, arrays(shapes, 1), strict=True):
        w.grad = torch.tensor(g, device=device)
    optimizer = build(torch, weights)
    return lambda: (optimizer.step(), device == "cuda" and torch.cuda.synchronize())


def floor_step(shapes: Shapes) -> Step:
    """Adam reads four arrays and writes three. This moves as many bytes, and does no more."""
    import jax

    size = [(sum(int(np.prod(shape)) for shape in shapes) * 7 // 3,)]
    return jax_step(lambda s, g: [s[0] + g[0]], jax.device_put(arrays(size)), size)


def has(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def adam() -> None:
    for name, title in [*itertools.product(["Adam"], SHAPES), ("RMSprop", next(iter(SHAPES)))]:
        shapes, twin = SHAPES[title], getattr(keras.optimizers, name)
        rivals = {
            "kopt": keras_step(getattr(kopt, name)(), shapes),
            "Keras": keras_step(twin(), shapes),
        }
        if BACKEND == "tensorflow":
            rivals["Keras, jit_compile=True"] = keras_step(twin(), shapes, xla=True)
        if has("optax"):
            rivals["Optax, jit"] = optax_step(name.lower(), shapes)
        if name == "Adam" and has("torch"):
            rivals["PyTorch, fused"] = torch_step(lambda t, w: t.optim.Adam(w, fused=True), shapes)
        if name == "Adam" and has("jax"):
            rivals["memory floor"] = floor_step(shapes)
        report(f"{name} step, {title}", race(rivals))


def twins() -> None:
    cases = {"large": LARGE[:2], "MLP": MLP, "many": MANY[:40]}
    modes = {"": False, ", XLA": True} if BACKEND == "tensorflow" else {"": False}
    print("\nKeras's time over kopt's: 2 tensors of 2048×2048, the MLP, 40 tensors of 64×64")
    print(f"  {'':<18}" + "".join(f"{case + mode:>12}" for mode in modes for case in cases))
    for name in sorted(
        {*kopt.__all__}
        & {*dir(keras.optimizers)} - {"Optimizer", "LossScaleOptimizer", "schedules"}
    ):
        ratios = []
        for xla, shapes in itertools.product(modes.values(), cases.values()):
            # Muon's time grows with the cube of a side.
            shapes = [(512, 512)] * 2 if name == "Muon" and shapes == cases["large"] else shapes
            homes = {"kopt": kopt, "Keras": keras.optimizers}
            found = race(
                {k: keras_step(getattr(home, name)(), shapes, xla) for k, home in homes.items()},
                7,
                0.03,
            )
            ratios.append(found["Keras"].median / found["kopt"].median)
        print(f"  {name:<18}" + "".join(f"{x:12.2f}" for x in ratios), flush=True)


def first() -> None:
    seconds: dict[str, list[float]] = {"kopt": [], "Keras": []}
    for _, (name, home) in itertools.product(
        range(3), [("kopt", kopt), ("Keras", keras.optimizers)]
    ):
        seconds[name].append(clock(lambda home=home: keras_step(home.Adam(), MANY)()))
    report(
        "Time to the first Adam step, 200 tensors of 64×64",
        {k: summarize(x) for k, x in seconds.items()},
    )


def sparse_step(optimizer: Any, rows: int) -> Step:
    import tensorflow as tf

    table, values = (
        keras.Variable(np.zeros((rows, 64), "float32")),
        tf.constant(arrays([(1024, 64)])[0]),
    )
    optimizer.build([table])

    def step() -> None:
        # Other rows at each step, a quarter of them twice. The lookup is a model's forward pass.
        indices = tf.random.uniform((768,), 0, rows, "int32")
        indices = tf.concat([indices, indices[:256]], 0)
        gradient = values + tf.gather(table.value, indices)
        optimizer.apply([tf.IndexedSlices(gradient, indices, tf.constant([rows, 64]))], [table])

    return tf.function(step, autograph=False).get_concrete_function()


def sparse() -> None:
    if BACKEND != "tensorflow":
        return
    for name, settings in (("Adagrad", {}), ("Adam", {"lazy": True})):
        ours = getattr(kopt, name)
        rivals = {
            "kopt": sparse_step(ours(**settings), 500_000),
            "kopt, 4 times the table": sparse_step(ours(**settings), 2_000_000),
            "Keras": sparse_step(getattr(keras.optimizers, name)(), 500_000),
            "Keras's SGD": sparse_step(keras.optimizers.SGD(), 500_000),
        }
        report(f"{'Lazy ' * bool(settings)}{name} step, 1,024 rows of 500,000×64", race(rivals, 5))


def matrix() -> None:
    def ten(step: Step) -> Step:
        return lambda: [step() for _ in range(10)]

    peers = {
        "Muon": {"Keras's Muon": lambda: keras_step(keras.optimizers.Muon(), MLP)},
        "SOAP": {},
        "Shampoo": {},
    }
    if has("optax"):
        peers["Muon"]["Optax's Muon"] = lambda: optax_step("muon", MLP)
    if has("pytorch_optimizer"):
        import pytorch_optimizer as other

        options = {
            "block_size": 256,
            "preconditioning_compute_steps": 10,
            "start_preconditioning_step": 10,
        }
        peers["SOAP"]["pytorch-optimizer"] = lambda: torch_step(lambda _, w: other.SOAP(w), MLP)
        peers["Shampoo"]["pytorch-optimizer"] = lambda: torch_step(
            lambda _, w: other.ScalableShampoo(w, **options), MLP
        )
    for name, others in peers.items():
        rivals = {
            "kopt": keras_step(getattr(kopt, name)(), MLP),
            "kopt's Adam": keras_step(kopt.Adam(), MLP),
        }
        rivals |= {label: build() for label, build in others.items()}
        report(
            f"Ten {name} steps, with one refresh, MLP 784-256-128-10",
            race({k: ten(x) for k, x in rivals.items()}, 5),
        )


def peak_memory(home: str) -> None:
    """In a process of its own, on Linux: the peak while stepping, apart from that of setting up."""
    step = keras_step({"kopt": kopt, "Keras": keras.optimizers}[home].Adam(), LARGE)
    step()
    Path("/proc/self/clear_refs").write_text("5")
    for _ in range(20):
        step()
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    print(int(status["VmHWM"].split()[0]) // 1024)


def memory() -> None:
    if sys.platform != "linux":
        return
    print("\nPeak memory of a process that takes Adam steps on 4 tensors of 2048×2048")
    for home in ("kopt", "Keras"):
        child = subprocess.run(
            [sys.executable, __file__, "--peak", home], capture_output=True, text=True, check=True
        )
        print(f"  {home:<28}{child.stdout.strip()} MB")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peak"]:
        peak_memory(sys.argv[2])
    else:
        print(f"{machine()}; Keras {keras.__version__} on {BACKEND}", end="")
        print(f" ({__import__('jax').devices()[0].device_kind})" if BACKEND == "jax" else "")
        for name in sys.argv[1:] or ["memory", "adam", "twins", "first", "sparse", "matrix"]:
            globals()[name]()
